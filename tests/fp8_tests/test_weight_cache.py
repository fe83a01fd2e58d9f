"""`fp8.cache_weights` saves casts, and changes nothing else."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8
import layers
import parallel_state as ps
from layers._backends.native import Backend
from tests.fp8_tests.common import DELAYED, RECIPES, assert_equal, draw, train_once, two_layers
from tests.ranks import on_ranks


@contextlib.contextmanager
def counting_weight_casts():
    casts, real = [], Backend.quantize

    def quantize(self, x, cast):
        casts.extend([x] if isinstance(x, tuple) else [])
        return real(self, x, cast)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "quantize", quantize)
        yield casts


def train(model, recipe, scope, call=lambda model, x: model(x)):
    """The state after three steps of three microbatches."""
    manager = fp8.Fp8Manager(model, recipe) if recipe is DELAYED else None
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(3):
        with scope(model):
            for microbatch in range(3):
                train_once(
                    functools.partial(call, model),
                    draw(4, 2, 16, seed=3 * step + microbatch),
                    recipe,
                )
        optimizer.step()
        optimizer.zero_grad()
        if manager is not None:
            manager.update()
    return model.state_dict()


def block(**options):
    return layers.TransformerLayer(
        16, 32, 2, hidden_dropout=0, attention_dropout=0, name="a", **options
    )


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    "call", [lambda model, x: model(x), layers.checkpoint], ids=["plain", "recomputed"]
)
def test_each_weight_is_cast_once_a_step_with_the_same_results(name, call):
    expected = train(block(), RECIPES[name], contextlib.nullcontext, call)
    with counting_weight_casts() as casts:
        assert_equal(train(block(), RECIPES[name], fp8.cache_weights, call), expected)
    assert len(casts) == 3 * 4


def test_weights_whose_gradients_go_to_main_grad_are_cached_too():
    layer = block(fuse_wgrad_accumulation=True)
    for weight in layer.parameters():
        weight.main_grad = torch.zeros_like(weight)
    with counting_weight_casts() as casts, fp8.cache_weights(layer):
        for _ in range(3):
            train_once(layer, draw(4, 2, 16), RECIPES["current"])
    assert len(casts) == 4


def test_a_weight_that_changes_inside_the_scope_is_refused_and_outside_it_is_seen():
    model, x = two_layers(), draw(4, 16)
    with fp8.autocast():
        with (
            pytest.raises(ps.StateError, match="layer 0 changed inside fp8.cache_weights"),
            fp8.cache_weights(model),
        ):
            before = model(x)
            with torch.no_grad():
                model[0].weight.neg_()
            model(x)
        assert not torch.equal(model(x), before)
        model[0].weight.data.neg_()  # which no counter sees
        with fp8.cache_weights(model):
            assert_equal(model(x), before)


@pytest.mark.parametrize("kind", ["fused", "foreach", "master weights"])
def test_an_optimisers_step_inside_the_scope_empties_the_cache(kind):
    def outputs(scope):
        model, results = two_layers(), []
        weights = [
            p.detach().clone() if kind == "master weights" else p for p in model.parameters()
        ]
        optimizer = torch.optim.AdamW(
            weights, 0.1, fused=kind == "fused", foreach=kind == "foreach"
        )
        with scope(model):
            for _ in range(2):
                results.append(train_once(model, draw(4, 16), RECIPES["current"]))
                for weight, parameter in zip(weights, model.parameters(), strict=True):
                    weight.grad = parameter.grad
                optimizer.step()
                for weight, parameter in zip(weights, model.parameters(), strict=True):
                    parameter.data.copy_(weight.data)
        return results

    assert_equal(outputs(fp8.cache_weights), outputs(contextlib.nullcontext))


def test_new_scales_and_other_recipes_get_casts_of_their_own():
    def outputs(scope):
        model = two_layers()
        manager, results = fp8.Fp8Manager(model, DELAYED), []
        with scope(model):
            with torch.inference_mode(), fp8.autocast():
                results.append(model(draw(4, 16)))
            for recipe in (RECIPES["current"], DELAYED, DELAYED, RECIPES["mxfp8"], DELAYED):
                results.append(train_once(model, draw(4, 16).requires_grad_(), recipe))
                manager.update()
        return results, model.state_dict()

    assert_equal(outputs(fp8.cache_weights), outputs(contextlib.nullcontext))


def test_what_cannot_be_cached_is_cast_on_every_call():
    def casts_of_two_calls(model, recipe):
        with counting_weight_casts() as casts, fp8.cache_weights(model):
            for _ in range(2):
                train_once(model, draw(4, 16), recipe)
        return len(casts)

    assert casts_of_two_calls(two_layers(), DELAYED) == 4  # without a manager
    model = two_layers()
    parametrize.register_parametrization(model[0], "weight", torch.nn.Tanh())
    assert casts_of_two_calls(model, RECIPES["current"]) == 3


def test_a_selective_checkpoint_sees_the_same_operations_twice():
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.maximum.default]
    )
    call = functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    found, expected = (
        train(two_layers(), RECIPES["block"], s, call)
        for s in (fp8.cache_weights, contextlib.nullcontext)
    )
    assert_equal(found, expected)


def test_scopes_nest_and_a_copy_is_outside_them():
    model = two_layers()
    with counting_weight_casts() as casts, fp8.cache_weights(model), fp8.autocast():
        with fp8.cache_weights([model[0]]):
            model(draw(4, 16))
        model(draw(4, 16))
        assert len(casts) == 2
        twin = copy.deepcopy(model)
        twin(draw(4, 16)), twin(draw(4, 16))
        assert len(casts) == 6
    with (
        pytest.raises(ps.ArgumentError, match="Pass the module itself"),
        fp8.cache_weights(model.parameters()),
    ):
        pass


@pytest.mark.parametrize(("pp", "fsdp"), [(1, False), (1, True), (2, False)])
@on_ranks(2)
def test_a_pipeline_caches_on_request_unless_fsdp_shards(rank, pp, fsdp):
    ps.initialize_model_parallel(1, pp)
    batches = [
        torch.randint(11, (8, 2), generator=torch.Generator().manual_seed(seed))
        for seed in range(2)
    ]

    def results(cache_weights):
        gpt = layers.GPT(11, 16, pp, 2)
        pipeline = layers.Pipeline(
            layers.data_parallel(gpt, fsdp=fsdp),
            lambda *args: gpt.loss(*args).sum(),
            microbatches=2,
            activation_shape=(8, 2, 16),
            cache_weights=cache_weights,
        )
        optimizer, losses = torch.optim.SGD(gpt.parameters(), 0.01), []
        with counting_weight_casts() as casts, fp8.autocast():
            for _ in range(2):
                losses += [pipeline.step(batches, batches), pipeline.evaluate(batches, batches)]
                optimizer.step()
        return losses, len(casts)

    (found, fewer), (expected, more) = results(True), results(False)
    assert_equal(found, expected)
    assert (fewer, more) == (32 if fsdp else 16, 32)
