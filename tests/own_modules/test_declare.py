"""What `declare` records, and what it refuses."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import layers
import parallel_state as ps
from tests.own_modules.plain import INIT, Model, materialize


def shard(rank, **sizes):
    layout = ps.Layout(sizes.pop("world_size"), **sizes)
    return ps.use(ps.ParallelContext.offline(layout, rank))


def holder(*shape):
    module = nn.Module()
    module.weight = nn.Parameter(torch.empty(shape))
    return module


@pytest.mark.parametrize("init", [INIT, nn.init.kaiming_uniform_])
def test_a_shard_starts_as_its_share_of_each_part(init):
    whole = holder(12, 5)
    layers.declare(whole, "weight", global_name="up", init=init)
    for rank in range(3):
        module = holder(4, 5)
        with shard(rank, world_size=3, tp=3):
            layers.declare(module, "weight", split_dim=0, parts=2, global_name="up", init=init)
        assert torch.equal(module.weight, whole.weight.view(2, 3, 2, 5)[:, rank].flatten(0, 1))


def test_a_declared_weight_starts_as_that_of_our_layer_of_the_same_name():
    ours = layers.Linear(5, 7, init_method=INIT, name="up")
    theirs = nn.Linear(5, 7)
    layers.declare(theirs, "weight", global_name="up.weight", init=INIT)
    assert torch.equal(ours.weight, theirs.weight)


def test_normal_init_draws_only_the_shard_of_a_tensor_that_would_not_fit():
    ranks = 2**16
    module = holder(16, 2**14)  # of 69 GB
    with shard(ranks - 1, world_size=ranks, tp=ranks):
        layers.declare(module, "weight", split_dim=0, init=layers.normal_init(0.5))
    assert module.weight.std().item() == pytest.approx(0.5, rel=0.01)


def test_without_an_init_the_values_stay():
    module = nn.Linear(3, 4)
    before = module.weight.detach().clone()
    layers.declare(module, "weight", split_dim=0, tie="words")
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize(
    ("keywords", "whole_shape", "split", "replicated", "partial"),
    [
        ({}, (2, 4), "", "tp cp dp", "cp dp"),
        ({"partial_grad": True}, (2, 4), "", "tp cp dp", "tp cp dp"),
        ({"split_dim": 1}, (2, 16), "tp", "cp dp", "cp dp"),
        ({"expert_dim": 0}, (6, 4), "ep", "etp edp", "edp"),
        ({"expert_dim": 0, "partial_grad": True}, (6, 4), "ep", "etp edp", "etp edp"),
        ({"expert_dim": 0, "split_dim": 1}, (6, 8), "etp ep", "edp", "edp"),
    ],
    ids=str,
)
def test_the_spec_names_the_axes(keywords, whole_shape, split, replicated, partial):
    module = holder(2, 4)
    with shard(0, world_size=24, tp=4, cp=2, ep=3, etp=2):
        layers.declare(module, "weight", **keywords)
    spec = module.shard_specs["weight"]
    assert spec.global_shape == whole_shape
    found = [" ".join(axes) for axes in (spec.split_axes, spec.replicated_axes, spec.partial_axes)]
    assert found == [split, replicated, partial]


def test_a_declared_parameter_and_its_copy_carry_megatrons_marks():
    module = holder(2, 4, 4)
    with shard(1, world_size=4, tp=2, ep=2):
        layers.declare(module, "weight", expert_dim=0, split_dim=2, parts=2)
    for weight in (module.weight, copy.deepcopy(module).weight):
        assert weight.tensor_model_parallel and not weight.allreduce
        assert (weight.partition_dim, weight.partition_stride) == (2, 2)


def test_a_shared_parameter_stays_shared_off_the_meta_device():
    with torch.device("meta"):
        model = Model()
    materialize(model)
    assert model.head.weight is model.embedding.weight
    assert torch.equal(model.head.weight, Model().embedding.weight)


def test_our_embedding_can_be_tied_to_a_head_of_torchs():
    with torch.device("meta"):
        model = nn.Sequential(layers.VocabParallelEmbedding(7, 3, name="words"), nn.Linear(3, 7))
    model[1].weight = model[0].weight
    layers.declare(model[0], "weight", tie="table")
    layers.declare(model[1], "weight", split_dim=0, tie="table")
    materialize(model)
    assert model[1].weight is model[0].weight
    assert torch.equal(model[1].weight, layers.VocabParallelEmbedding(7, 3, name="words").weight)


def test_two_tensors_with_one_tie_get_one_warning():
    model = Model()
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    with pytest.warns(ps.LayoutWarning, match="embedding.weight and head.weight .* 'words'") as got:
        layers.clip_grad_norm_(model, 1.0)
    assert [warning.filename for warning in got] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layers.clip_grad_norm_(model, 1.0)  # once is enough
    with pytest.warns(ps.LayoutWarning, match="train apart"):
        layers.Pipeline(copy.deepcopy(model), torch.sub, microbatches=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layers.clip_grad_norm_(Model(), 1.0)


def test_a_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        model = Model()
        layers.clip_grad_norm_(model, 1.0)
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"name": "wieght"}, "no parameter 'wieght' .*'weight'"),
        ({"split_dim": 2}, r"split_dim=2 is not a dimension .* \(6, 4\)"),
        ({"expert_dim": -3}, "expert_dim=-3"),
        ({"split_dim": 0.0}, "split_dim=0.0"),
        ({"parts": 2}, "Pass split_dim too"),
        ({"split_dim": 0, "parts": 0}, "parts=0"),
        ({"split_dim": 0, "parts": 4}, "multiple of 4"),
        ({"split_dim": 0, "expert_dim": -2}, "are both 0"),
        ({"split_dim": 0, "partial_grad": True}, "Pass one of the two"),
        ({"global_name": ""}, "global_name=''"),
        ({"tie": True}, "tie=True"),
        ({"init": 0.02}, r"init=0.02 .* normal_init"),
        ({"init": torch.zeros_like}, "Fill it in place"),
        ({"context": "tp"}, "context='tp'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_declaration_is_refused_and_changes_nothing(keywords, message):
    module = nn.Linear(4, 6)
    before = module.weight.detach().clone()
    with pytest.raises(ps.ArgumentError, match=message):
        layers.declare(module, **{"name": "weight", **keywords})
    assert torch.equal(module.weight, before)
    assert not hasattr(module, "shard_specs") and not vars(module.weight)


def test_a_module_that_cannot_take_the_declaration_is_refused():
    for module, name, keywords, message in [
        (nn.Sequential(nn.Linear(2, 2)), "0.weight", {}, "holds it directly"),
        (torch.ones(2), "weight", {}, "got a Tensor"),
        (nn.LazyLinear(2), "weight", {}, "no shape yet"),
        (layers.Linear(2, 2), "weight", {"split_dim": 0}, "has sharded 'weight' itself"),
    ]:
        before = dict(getattr(module, "shard_specs", {}))
        with pytest.raises(ps.ArgumentError, match=message):
            layers.declare(module, name, **keywords)
        assert getattr(module, "shard_specs", {}) == before


@pytest.mark.parametrize("keywords", [{"partial_grad": True}, {"split_dim": 0}], ids=str)
def test_a_later_declaration_keeps_the_shard_and_the_labels(keywords):
    with shard(1, world_size=2, tp=2):
        once, thrice = holder(4, 6), holder(4, 6)
        layers.declare(once, "weight", tie="table", init=INIT, **keywords)
        layers.declare(thrice, "weight", tie="table", **keywords)
        layers.declare(thrice, "weight", global_name="head.weight")
        layers.declare(thrice, "weight", init=INIT)
        with pytest.raises(ps.ArgumentError, match="Declare it once"):
            layers.declare(thrice, "weight", split_dim=1)
    assert thrice.shard_specs == once.shard_specs
    assert torch.equal(thrice.weight, once.weight)


def test_a_copy_can_take_another_name_and_its_values():
    first, expected = holder(4, 6), holder(4, 6)
    layers.declare(first, "weight", partial_grad=True, global_name="first", init=INIT)
    layers.declare(expected, "weight", global_name="second", init=INIT)
    second = copy.deepcopy(first)
    layers.declare(second, "weight", global_name="second")
    second.reset_parameters()
    assert torch.equal(layers.full_state_dict(second)["second"], expected.weight)


def test_a_parametrization_comes_before_the_declaration():
    early, late = nn.Linear(4, 6), nn.Linear(4, 6)
    layers.declare(late, "weight", split_dim=0)
    for module in (early, late):
        nn.utils.parametrize.register_parametrization(module, "weight", nn.Tanh())
    layers.declare(early.parametrizations.weight, "original", split_dim=0)
    assert "parametrizations.weight.original" in layers.full_state_dict(early)
    with pytest.raises(ps.ArgumentError, match="weight was declared, but is now computed"):
        layers.clip_grad_norm_(late, 1.0)


def test_a_declared_parameter_may_be_deleted_or_hold_integers():
    module = nn.Linear(4, 6)
    module.codes = nn.Parameter(torch.zeros(3, dtype=torch.int8), requires_grad=False)
    layers.declare(module, "codes", init=nn.init.ones_)
    layers.declare(module, "bias", partial_grad=True)
    del module.bias
    assert module.double().weight.dtype == torch.float64
    assert layers.full_state_dict(module)["codes"].tolist() == [1, 1, 1]


def test_a_shallow_copy_does_not_quietly_ignore_a_conversion():
    module = holder(2)
    layers.declare(module, "weight")
    module = copy.copy(module)
    with pytest.raises(ps.StateError, match="use copy.deepcopy"):
        module.half()


def test_saved_parameters_load_as_plain_weights(tmp_path):
    parameters = dict(nn.Sequential(Model(), layers.Linear(2, 2)).named_parameters())
    torch.save(parameters, tmp_path / "parameters.pt")
    torch.testing.assert_close(
        torch.load(tmp_path / "parameters.pt", weights_only=True), parameters
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tie": "other"}, "as tie='words' and tie='other'"),
        ({"split_dim": 0}, "different shards"),
        ({"partial_grad": True}, "in only one.*copy_to_tensor_model_parallel_region"),
    ],
)
def test_a_shared_tensor_that_is_declared_in_two_ways_is_refused(keywords, message):
    model = Model()
    layers.declare(model.head, "weight", **keywords)
    with pytest.raises(ps.ArgumentError, match=message):
        layers.clip_grad_norm_(model, 1.0)


@pytest.mark.parametrize("std", [-1.0, float("nan"), float("inf"), True, "0.02"])
def test_normal_init_refuses_what_is_no_deviation(std):
    with pytest.raises(ps.ArgumentError, match="std="):
        layers.normal_init(std)
