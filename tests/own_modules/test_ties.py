"""A tied weight is one tensor, wherever its ends are and whoever gives it values."""

import pytest
import torch
from torch import nn

import layers
import parallel_state as ps
from tests.own_modules.plain import materialize
from tests.own_modules.test_training import assert_same, start
from tests.ranks import on_ranks, run_ranks

SIZE = 4
WIDE, NARROW = layers.normal_init(1.0), layers.normal_init(0.1)


def torchs(**keywords):
    return lambda: (nn.Linear(SIZE, SIZE, bias=False), {"tie": "table", **keywords})


def ours(name, **keywords):
    return lambda: (layers.Linear(SIZE, SIZE, bias=False, name=name), {"tie": "table", **keywords})


def build(ends):
    """This rank's chunks of four stages. `ends` makes the tied ones, by their numbers."""
    ranks = ps.get_pipeline_model_parallel_world_size()
    rank = ps.get_pipeline_model_parallel_rank()
    chunks = []
    shared = None
    for stage in range(rank, 4, ranks):
        chunk = nn.ModuleDict()
        if stage in ends:
            module, keywords = ends[stage]()
            module.weight = shared = module.weight if shared is None else shared
            layers.declare(module, "weight", **keywords)
            chunk[str(stage)] = module
        chunks.append(chunk)
    return chunks


ENDS = {
    "an init on the last": (torchs(), torchs(init=WIDE)),
    "an init on each": (torchs(init=WIDE), torchs(init=NARROW)),
    "two of our layers": (ours("first"), ours("last")),
    "our layer, then an init": (ours("first"), torchs(init=WIDE)),
    "an init, then our layer": (torchs(init=WIDE), ours("last")),
    "by name": (ours("first", tie=None), torchs(tie=None, global_name="first.weight")),
}


def initial_values(layout):
    found = {}
    for case, pair in ENDS.items():
        for stages in ((0, 3), (1, 2)):
            for device in ("cpu", "meta"):
                with start(layout):
                    with torch.device(device):
                        chunks = build(dict(zip(stages, pair, strict=True)))
                    if device == "meta":
                        materialize(nn.ModuleList(chunks))
                    layers.GradientSync(chunks)
                    (weight,) = nn.ModuleList(chunks).parameters()
                    found[case, stages, device] = weight.detach()
    return found


def test_it_starts_with_the_same_values_on_any_layout_and_after_a_meta_build():
    (expected,) = run_ranks(1, lambda rank: initial_values(ps.Layout(1)))
    for (case, _, _), weight in expected.items():
        assert_same({case: weight}, {case: expected[case, (0, 3), "cpu"]})
    assert expected["an init on each", (0, 3), "cpu"].std() > 0.5  # the first one's
    found = run_ranks(2, lambda rank: initial_values(ps.Layout(2, pp=2, vpp=2)))
    assert_same(found, [expected] * 2)


@on_ranks(4)
def test_ends_that_are_cut_differently_are_refused(rank):
    with start(ps.Layout(4, tp=2, pp=2)):
        chunks = build({0: torchs(split_dim=0), 1: torchs(split_dim=0, parts=2)})
        with pytest.raises(
            ps.AgreementError, match=r"the tied weight .* at \[\[\d, 0\], \[\d, 0\]\]"
        ):
            layers.GradientSync(chunks)


@on_ranks(2)
def test_an_end_that_is_frozen_alone_is_refused(rank):
    with start(ps.Layout(2, pp=2)):
        chunk, _ = build({0: torchs(), 1: torchs()})
        sync = layers.GradientSync(chunk)
        if rank == 1:
            chunk["1"](torch.ones(SIZE)).sum().backward()
        else:
            chunk.requires_grad_(False)
        sync.finish()
        with pytest.raises(ps.AgreementError, match='0.weight is frozen on rank 0.*allow."ties"'):
            layers.full_state_dict(chunk)


@on_ranks(2)
def test_a_sparse_gradient_joins_the_other_ends(rank):
    with start(ps.Layout(2, pp=2)):
        end = nn.Embedding(SIZE, SIZE, sparse=True) if rank == 0 else nn.Linear(SIZE, SIZE, False)
        layers.declare(end, "weight", tie="table")
        sync = layers.GradientSync(end)
        end(torch.tensor([2]) if rank == 0 else torch.ones(SIZE)).sum().backward()
        sync.finish()
    assert end.weight.grad.tolist() == [[value] * SIZE for value in (1, 1, 2, 1)]


@on_ranks(4)
def test_fsdp2_is_refused_for_two_ends_on_one_rank(rank):
    with start(ps.Layout(4, pp=2, vpp=2)):
        chunks = build({stage: torchs() for stage in range(4)})
        with pytest.raises(ps.ArgumentError, match="Use fsdp=False"):
            layers.GradientSync([layers.data_parallel(nn.Sequential(c), fsdp=True) for c in chunks])


@on_ranks(4)
def test_ends_that_are_sharded_differently_are_not_added_up_in_the_full_state(rank):
    ps.initialize_model_parallel(2, 2)
    module = nn.Linear(SIZE, SIZE, bias=False)
    split_dim = ps.get_pipeline_model_parallel_rank()
    module.weight = nn.Parameter(torch.ones(SIZE, SIZE).chunk(2, split_dim)[0].clone())
    layers.declare(module, "weight", split_dim=split_dim, global_name="table")
    with pytest.raises(ps.ArgumentError, match="shards of table have 32 elements"):
        layers.full_state_dict(module)
