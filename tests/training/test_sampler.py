"""`GlobalBatchSampler`: the data of a step does not depend on the layout."""

from collections import Counter
from itertools import chain, islice

import pytest
import torch
from torch.utils.data import DataLoader

import parallel_state as ps
from tests.ranks import on_ranks


def batches(count, *args, **options):
    return list(islice(ps.GlobalBatchSampler(*args, **options), count))


def offline(layout, rank):
    return ps.ParallelContext.offline(layout, rank)


@pytest.mark.parametrize("size", [1, 2, 7, 64, 65, 1000])
def test_each_epoch_has_every_sample_once(size):
    stream = list(chain(*batches(size, size, 3)))
    epochs = [stream[start : start + size] for start in range(0, 3 * size, size)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert size < 7 or len({*map(tuple, epochs), tuple(range(size))}) == 4
    assert list(chain(*batches(size, size, 3, shuffle=False))) == 3 * list(range(size))


@pytest.mark.parametrize("sizes", [{}, {"tp": 2}, {"cp": 2, "pp": 2}, {"ep": 4}, {"tp": 8}])
def test_a_run_that_resumes_on_any_layout_reads_one_processs_batches(sizes):
    layout = ps.Layout(8, **sizes)
    whole = torch.tensor(batches(9, 50, 16, seed=3))
    for rank in range(8):
        own = batches(5, 50, 16, seed=3, first_step=4, context=offline(layout, rank))
        assert own == whole[4:].chunk(layout.dp, dim=1)[layout.index(rank, "dp")].tolist()


def test_the_order_is_that_of_runs_already_saved_however_large_the_dataset():
    assert batches(2, 10, 4) == [[6, 7, 2, 8], [0, 9, 1, 5]]
    assert batches(1, 10**13, 2, seed=5, first_step=10**12) == [[6999949714561, 3874603134040]]


def test_every_order_is_about_as_likely():
    counts = Counter(map(tuple, batches(2400, 4, 4)))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 49.7  # p = 0.001
    (order,) = batches(1, 4096, 4096, seed=1)
    neighbours = torch.tensor([order[:-1], order[1:], list(range(4095))]).double()
    assert torch.corrcoef(neighbours).triu(1).abs().max() < 0.06


def test_a_data_loader_takes_it_and_starts_again_at_the_first_step():
    sampler = ps.GlobalBatchSampler(10, 4, first_step=2)
    loader = DataLoader(range(100, 110), batch_sampler=sampler)
    for _ in range(2):
        assert [(x - 100).tolist() for x in islice(loader, 3)] == batches(5, 10, 4)[2:]


def test_bad_arguments_are_named():
    for name, value in (("size", 0), ("global_batch_size", 2.0), ("first_step", -1), ("seed", "")):
        with pytest.raises(ps.ArgumentError, match=f"{name}={value!r}"):
            ps.GlobalBatchSampler(**{"size": 8, "global_batch_size": 2, name: value})
    with pytest.raises(ps.ArgumentError, match="Pass a ParallelContext"):
        ps.GlobalBatchSampler(8, 2, context=ps.Layout(2))
    with pytest.raises(ps.LayoutError, match=r"global_batch_size=6 .* multiple of 4"):
        ps.GlobalBatchSampler(8, 6, context=offline(ps.Layout(4), 0))


@on_ranks(2)
def test_one_that_is_made_before_the_groups_never_gives_replicas_the_same_samples(rank):
    early = ps.GlobalBatchSampler(8, 4, shuffle=False)
    with pytest.raises(ps.NotInitializedError, match="initialize_model_parallel"):
        iter(early)
    ps.initialize_model_parallel()
    assert next(iter(early)) == [2 * rank, 2 * rank + 1]
