"""What accessors say when there are no groups, and Apex's names for them."""

import pytest
import torch
import torch.distributed as dist

import layers
import parallel_state as ps
from parallel_state.compat import apex
from tests.ranks import fake_world, on_ranks


def test_a_lone_process_has_size_one_and_rank_zero():
    getters = [name for name in dir(ps) if name.startswith("get_") and "virtual" not in name]
    for suffix, expected in (("_world_size", 1), ("_rank", 0)):
        answers = {name: getattr(ps, name)() for name in getters if name.endswith(suffix)}
        assert set(answers.values()) == {expected}, answers
    assert ps.is_pipeline_first_stage() and ps.is_pipeline_last_stage() and not ps.is_initialized()


def test_a_group_that_was_never_built_says_so():
    with pytest.raises(
        ps.NotInitializedError, match=r"never initialized.*initialize_model_parallel\(\)"
    ) as error:
        ps.get_amax_reduction_group()
    assert all(
        isinstance(error.value, kind)
        for kind in (AssertionError, RuntimeError, ps.ParallelStateError)
    )
    assert ps.get_tensor_model_parallel_group(check_initialized=False) is None
    with pytest.raises(ps.NotInitializedError, match="needs torch.distributed"):
        ps.initialize_model_parallel()


@on_ranks(1, backend=None)
def test_errors_tell_the_reasons_for_a_missing_group_apart(rank):
    fake_world(1, 4)
    with pytest.raises(ps.NotInitializedError, match="never initialized"):
        ps.get_data_parallel_world_size()  # 1 would be silently wrong here
    context = ps.initialize_model_parallel(1, 4, create_gloo_process_groups=False)
    with pytest.raises(ps.NotInitializedError, match="not a member.*is_rank_in_embedding_group"):
        ps.get_embedding_group()
    with pytest.raises(
        ps.NotInitializedError, match="not built for this layout.*create_gloo_process_groups"
    ):
        ps.get_data_parallel_group_gloo()
    with pytest.raises(ps.ArgumentError, match="Did you mean 'embedding'"):
        context.group("embeding")
    with pytest.raises(AssertionError, match="already initialized"):
        ps.initialize_model_parallel()
    context.destroy()
    for ask in (
        ps.get_tensor_model_parallel_group,
        ps.get_tensor_model_parallel_rank,
        context.device_mesh,
    ):
        with pytest.raises(ps.NotInitializedError, match="destroyed"):
            ask()
    assert ps.current() is None and ps.get_embedding_group(check_initialized=False) is None


def test_a_launched_rank_is_not_a_lone_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(ps.NotInitializedError):
        ps.get_data_parallel_rank()


def test_an_empty_variable_counts_as_unset(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "")
    assert ps.get_data_parallel_world_size() == 1
    # A batch script's shell, which has announced ranks that it has not started yet.
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("PARALLEL_STATE_LAUNCHER", "")
    with pytest.raises(ps.NotInitializedError):
        ps.get_data_parallel_world_size()


def test_a_shard_can_be_built_offline_but_not_run():
    whole = layers.Linear(4, 8, name="fc")
    with ps.use(ps.ParallelContext.offline(ps.Layout(4, tp=4), 1)):
        shard = layers.Linear(4, 8, parallel_mode="column", name="fc")
        assert ps.get_tensor_model_parallel_rank() == 1
        with pytest.raises(ps.NotInitializedError, match="offline"):
            ps.get_tensor_model_parallel_group()
    assert torch.equal(shard.weight, whole.weight[2:4])
    with pytest.raises(ps.NotInitializedError, match="offline"):
        shard(torch.ones(1, 4))


def test_layers_honour_the_setters_before_initialisation():
    whole = layers.Linear(4, 8, name="fc")
    ps.set_tensor_model_parallel_world_size(4)
    ps.set_tensor_model_parallel_rank(3)
    shard = layers.Linear(4, 8, parallel_mode="column", name="fc")
    assert torch.equal(shard.weight, whole.weight[6:]) and ps.get_expert_tensor_parallel_rank() == 3
    ps.destroy_model_parallel()
    assert ps.get_tensor_model_parallel_world_size() == 1
    with pytest.raises(ps.NotInitializedError, match="setters"):
        shard(torch.ones(1, 4))


@on_ranks(1, backend=None)
def test_a_layer_from_before_initialisation_refuses_to_run_under_tp(rank):
    fake_world(0, 2)
    parallel, plain = layers.Linear(4, 8, parallel_mode="column"), layers.Linear(4, 8)
    ps.initialize_model_parallel(2)
    with pytest.raises(ps.NotInitializedError, match="built before.*tp=2"):
        parallel(torch.ones(1, 4))
    assert plain(torch.ones(1, 4)).shape == (1, 8)
    with ps.use(None):
        assert parallel(torch.ones(1, 4)).shape == (1, 8)


@pytest.mark.slow
def test_accessors_compile_and_follow_the_context():
    @torch.compile(fullgraph=True, backend="eager")
    def describe(x):
        return (
            x * ps.get_tensor_model_parallel_world_size()
            + ps.get_data_parallel_rank()
            + ps.is_pipeline_last_stage()
        )

    for tp, rank, expected in [(2, 7, 24), (4, 0, 41)]:
        with ps.use(ps.ParallelContext.offline(ps.Layout(8, tp=tp), rank)):
            assert describe(torch.tensor(10)) == expected
    assert describe(torch.tensor(10)) == 11


@on_ranks(1)
def test_the_memory_buffer_is_reused_and_dies_with_the_context(rank):
    ps.initialize_model_parallel()
    first = ps.get_global_memory_buffer().get_tensor((4, 4), torch.float32, "scratch")
    assert (
        ps.get_global_memory_buffer().get_tensor((2, 3), torch.float32, "scratch").data_ptr()
        == first.data_ptr()
    )
    ps.destroy_model_parallel()
    with pytest.raises(ps.NotInitializedError):
        ps.get_global_memory_buffer()


@on_ranks(1, backend=None)
def test_apexs_module_keeps_its_names_and_its_amax_accessor(rank):
    fake_world(13, 16)
    assert apex.is_unitialized() and apex.get_rank_info() == (0, 0, 0, 0)
    apex.initialize_model_parallel(
        tensor_model_parallel_size_=2,
        pipeline_model_parallel_size_=4,
        virtual_pipeline_model_parallel_size_=2,
        pipeline_model_parallel_split_rank_=2,
    )
    ranks = dist.get_process_group_ranks
    assert (
        ranks(apex.get_amax_reduction_group())
        == ranks(ps.get_amax_reduction_group())
        == [12, 13, 14, 15]
    )
    assert ranks(apex.get_embedding_group()) == [1, 9, 13]
    assert ranks(apex.get_decoder_relative_position_embedding_group()) == [9, 13]
    assert not apex.is_rank_in_encoder_relative_position_embedding_group()
    assert apex.get_data_parallel_src_rank() == 13 and apex.get_rank_info() == (0, 1, 3, 0)
    assert apex.is_pipeline_stage_after_split() and apex.is_pipeline_stage_before_split(1)
    assert not apex.is_pipeline_stage_at_split()

    assert not apex.is_pipeline_last_stage() and not apex.is_rank_in_embedding_group()
    apex.set_virtual_pipeline_model_parallel_rank(1)
    assert apex.is_pipeline_last_stage() and apex.is_rank_in_embedding_group()
    apex.destroy_model_parallel()
    with pytest.raises(ps.LayoutError):
        apex.initialize_model_parallel(32)  # Apex would clamp it to 16
