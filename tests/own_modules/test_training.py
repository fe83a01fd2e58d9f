"""A model of torch's own modules, with declared parameters, beside one process."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layers
import parallel_state as ps
from layers import mappings
from tests.layer_tests.cases import draw
from tests.own_modules.plain import DOUBLE, HIDDEN, INIT, Block, Model, Trainer, materialize
from tests.ranks import on_ranks, run_ranks


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


def start(layout):
    """Seed, and enter a new context."""
    ps.manual_seed(0)
    return ps.use(ps.create_context(layout))


def on_meta():
    with torch.device("meta"):
        return Model()


BUILDS = {
    "plain": Model,
    "meta": lambda: materialize(on_meta()),
    "deepcopy": lambda: copy.deepcopy(Model()),
    "deepcopy on meta": lambda: materialize(copy.deepcopy(on_meta())),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (ps.Layout(4, tp=2, pp=2), {}),
        (ps.Layout(4, tp=2, pp=2), {"deferred": True}),
        (ps.Layout(4, tp=2), {}),
        (ps.Layout(4, tp=2), {"fsdp": True}),
        (ps.Layout(4, tp=2, cp=2), {"fsdp": True, "deferred": True}),
        (ps.Layout(4, pp=2), {"fsdp": True}),
    ],
    ids=str,
)
def test_it_trains_as_one_process_however_it_was_built(layout, options):
    def body(rank):
        with start(layout):
            return {how: Trainer(build(), **options).train([1, 2]) for how, build in BUILDS.items()}

    expected = Trainer(Model()).train([1, 2])
    assert expected["figures"][1] > 0.5  # so the norm decides the step
    for found in run_ranks(layout.world_size, body, timeout=240):
        assert_same(found, dict.fromkeys(BUILDS, expected))


def test_it_goes_on_from_a_checkpoint_on_other_layouts(tmp_path):
    def body(rank):
        with start(ps.Layout(4, tp=2, pp=2)):
            trainer = Trainer(Model())
            trainer.train([1])
            layers.save_checkpoint(tmp_path, trainer.model, trainer.optimizer)
        results = []
        for layout, fsdp in (ps.Layout(4, tp=4), False), (ps.Layout(4, pp=2), True):
            with start(layout):
                results.append(resume(fsdp=fsdp))
        return results

    def resume(**options):
        ps.manual_seed(1)
        trainer = Trainer(Model(), **options)
        layers.load_checkpoint(tmp_path, trainer.model, trainer.optimizer)
        return trainer.train([2])

    trainer = Trainer(Model())
    trainer.train([1])
    expected = trainer.train([2])
    for results in run_ranks(4, body):
        assert_same(results, [expected, expected])
    assert_same(resume(), expected)


@on_ranks(4)
def test_verify_passes_it_and_names_a_gradient_that_was_not_declared_partial(rank):
    def with_a_plain_norm():
        model = Model()
        model.blocks[0].norm = nn.LayerNorm(HIDDEN, **DOUBLE)
        return model

    def run(model):
        return Trainer(model).passes(1)

    with start(ps.Layout(4, tp=2, pp=2)):
        assert "gradients" in layers.verify(Model, run)
    with (
        start(ps.Layout(4, tp=4)),
        pytest.raises(ps.AgreementError, match=r"blocks\.0\.norm"),
    ):
        layers.verify(with_a_plain_norm, run)


@on_ranks(2)
def test_verify_compares_a_sparse_gradient(rank):
    tokens = torch.arange(16).view(8, 2) % 11

    def check(partial_grad):
        def build():
            table = nn.Embedding(11, 4, sparse=True)
            layers.declare(table, "weight", partial_grad=partial_grad, init=INIT)
            return table

        def run(table):
            table(mappings.scatter_to_sequence_parallel_region(tokens)).sum().backward()

        return layers.verify(
            build, run, optimizer=lambda table: torch.optim.SGD(table.parameters(), 0.1)
        )

    with start(ps.Layout(2, tp=2)):
        assert "1 gradients, 1 updates" in check(partial_grad=True)
        with pytest.raises(ps.AgreementError, match="the gradient of weight"):
            check(partial_grad=False)


@on_ranks(2)
def test_fsdp2_can_shard_it_before_it_leaves_the_meta_device(rank):
    ps.manual_seed(0)
    with ps.use(ps.ParallelContext.offline(ps.Layout(1), 0)):
        expected = layers.full_state_dict(Model())
    with start(ps.Layout(2)):
        model = materialize(layers.data_parallel(on_meta(), fsdp=True))
        assert_same(layers.full_state_dict(model), expected)
        assert model.head.weight is model.embedding.weight


def replace_by_assignment(block):
    block.norm.weight = nn.Parameter(block.norm.weight.detach().clone())
    return block


def load_by_assignment(block):
    block.load_state_dict(copy.deepcopy(block.state_dict()), assign=True)
    return block


def convert_by_swapping(block):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        block.to("cpu").load_state_dict(copy.deepcopy(block.state_dict()))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return block


def copy_while_frozen(block):
    return copy.deepcopy(block.requires_grad_(False)).requires_grad_(True)


def compile_in_place(block):
    block.compile(backend="aot_eager")
    return block


@on_ranks(2)
def test_a_partial_gradient_is_summed_once_whatever_happens_to_its_parameter(rank):
    x = draw(4, 2, HIDDEN)

    def gradients(block, x):
        for _ in range(2):
            block(x).square().sum().backward()
        return [block.norm.weight.grad, block.norm.bias.grad]

    ps.manual_seed(0)
    with ps.use(ps.ParallelContext.offline(ps.Layout(1), 0)):
        expected = gradients(Block("block", dropout=0), x)
    with start(ps.Layout(2, tp=2)):
        for change in (
            replace_by_assignment,
            load_by_assignment,
            convert_by_swapping,
            copy_while_frozen,
            compile_in_place,
            copy.copy,
            nn.Module.cpu,
        ):
            found = gradients(change(Block("block", dropout=0)), x.chunk(2)[rank])
            assert_same({change.__name__: found}, {change.__name__: expected})


def run_on_derived_weights(norm, x):
    weights = {name: 2 * parameter for name, parameter in norm.named_parameters()}
    return torch.func.functional_call(norm, weights, x)


def run_on_weights_from_elsewhere(norm, x):
    master = torch.ones_like(norm.weight, requires_grad=True)
    master.register_hook(lambda grad: setattr(norm.weight, "grad", grad))
    return torch.func.functional_call(norm, {"weight": 2 * master}, x)


def compile_with_a_detached_weight(norm, x):
    return torch.compile(lambda: x * norm.weight.detach() + norm.bias, backend="aot_eager")()


@pytest.mark.slow
@on_ranks(2)
def test_a_partial_gradient_is_summed_once_however_it_arrives(rank):
    def gradients(x):
        found = {}
        for run in (
            run_on_derived_weights,
            run_on_weights_from_elsewhere,
            compile_with_a_detached_weight,
        ):
            norm = Block("block").norm
            run(norm, x).square().sum().backward()
            found[run.__name__] = norm.weight.grad, norm.bias.grad
        table = nn.Embedding(2, HIDDEN, sparse=True, **DOUBLE)
        layers.declare(table, "weight", partial_grad=True)
        (table(x[..., 0].gt(0).long()) * x).sum().backward()
        return found | {"sparse": table.weight.grad.to_dense()}

    x = draw(4, 2, HIDDEN)
    with start(ps.Layout(2)):
        expected = gradients(x)
    with start(ps.Layout(2, tp=2)):
        assert_same(gradients(x.chunk(2)[rank]), expected)
        norm = Block("block").norm
        mixed = norm.weight + torch.ones(HIDDEN, requires_grad=True)
        with pytest.raises(ps.ArgumentError, match="Declare all of them"):
            torch.func.functional_call(norm, {"weight": mixed}, x)


@on_ranks(2)
def test_a_gradient_sync_refuses_a_parameter_that_has_been_replaced(rank):
    with start(ps.Layout(2, tp=2)):
        block = Block("block")
        sync = layers.GradientSync(block, deferred=True)
        load_by_assignment(block)(draw(2, 2, HIDDEN)).sum().backward()
        with pytest.raises(ps.StateError, match="block.norm.weight has been replaced"):
            sync.finish()


def test_it_can_be_pickled():
    model = pickle.loads(pickle.dumps(on_meta()))
    assert_same(Trainer(materialize(model)).train([1]), Trainer(Model()).train([1]))


class Experts(nn.Module):
    """Four gated experts in two stacks. Every token goes to every one."""

    def __init__(self):
        super().__init__()
        held = 4 // ps.get_expert_model_parallel_world_size()
        inner = 6 // ps.get_expert_tensor_parallel_world_size()
        self.up = nn.Parameter(torch.empty(held, 2 * inner, HIDDEN, **DOUBLE))
        self.down = nn.Parameter(torch.empty(held, HIDDEN, inner, **DOUBLE))
        layers.declare(self, "up", expert_dim=0, split_dim=1, parts=2, global_name="up", init=INIT)
        layers.declare(self, "down", expert_dim=0, split_dim=2, global_name="down", init=INIT)

    def forward(self, x):
        is_alone = ps.current() is None
        group = None if is_alone else ps.get_expert_tensor_and_model_parallel_group()
        x = mappings.gather_from_sequence_parallel_region(x, group=group)
        gate, value = torch.einsum("th,efh->tef", x, self.up).chunk(2, dim=-1)
        term = torch.einsum("tef,ehf->th", F.silu(gate) * value, self.down)
        return mappings.reduce_scatter_to_sequence_parallel_region(term, group)


@pytest.mark.parametrize(
    "layout", [ps.Layout(4, ep=2), ps.Layout(4, tp=2, ep=2, etp=2), ps.Layout(4, etp=2)], ids=str
)
def test_a_stack_of_experts_trains_as_one_process_and_reloads(layout, tmp_path):
    def step(x):
        model = Experts()
        sync = layers.GradientSync(model)
        model(x).square().sum().backward()
        sync.finish()
        norm = layers.clip_grad_norm_(model, 1.0)
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        layers.check_replicas(model)
        return model, {"norm": norm, **layers.full_state_dict(model)}

    def body(rank):
        with start(layout):
            model, results = step(tokens.chunk(4)[rank])
            layers.save_checkpoint(tmp_path, model)
            return results

    tokens = draw(8, HIDDEN)
    _, expected = step(tokens)
    assert_same(run_ranks(4, body), [expected] * 4)
    loaded = Experts()
    layers.load_checkpoint(tmp_path, loaded)
    assert_same([loaded.up, loaded.down], [expected["up"], expected["down"]])
