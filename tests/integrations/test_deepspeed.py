"""Real DeepSpeed, with the `parallel_state` module as its `mpu`."""

import logging
import os
import warnings

import pytest
from torch.testing import assert_close

import layers
import parallel_state as ps
from tests.integrations import toy
from tests.ranks import fake_world, on_ranks, run_ranks

pytestmark = pytest.mark.slow


def load_deepspeed(rank):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank))
    warnings.simplefilter("ignore")
    import deepspeed

    # Or it would be compiled; Gloo serves instead.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def make_engine(deepspeed, mpu, stage, max_norm):
    gpt = toy.model()
    config = {
        "train_batch_size": toy.BATCH,
        "gradient_clipping": max_norm or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 4096,
            "stage3_param_persistence_threshold": 0,  # or a model this small would not be sharded
        },
    }
    return deepspeed.initialize(model=gpt, optimizer=toy.optimizer(gpt), config=config, mpu=mpu)[0]


def train(engine, steps):
    for step in steps:
        tokens, target = toy.batch(step)
        engine.backward(engine.module.loss(engine(tokens), target).mean())
        engine.step()


def train_with_a_restart(deepspeed, mpu, stage, max_norm, folder):
    first = make_engine(deepspeed, mpu, stage, max_norm)
    train(first, range(toy.STEPS - 1))
    first.save_checkpoint(folder)
    second = make_engine(deepspeed, mpu, stage, max_norm)
    second.load_checkpoint(folder)
    train(second, [toy.STEPS - 1])
    with deepspeed.zero.GatheredParameters(list(second.parameters())):
        return layers.full_state_dict(second.module)


TP, CP = {"tensor_model_parallel_size": 2}, {"context_parallel_size": 2}
CASES = [  # the layout on four ranks, the ZeRO stage and the clipping
    (TP, 0, None),
    (TP, 0, toy.MAX_NORM),
    (TP, 1, toy.MAX_NORM),
    (TP, 3, toy.MAX_NORM),
    (CP, 0, None),
    (CP | TP, 2, toy.MAX_NORM),
    (CP, 3, None),
]


def every_case(rank, folder, expected):
    deepspeed = load_deepspeed(rank)
    for number, (layout, stage, max_norm) in enumerate(CASES):
        context = ps.initialize_model_parallel(**layout)
        mpu = ps if context.layout.cp == 1 else ps.compat.deepspeed_mpu
        found = train_with_a_restart(deepspeed, mpu, stage, max_norm, folder / str(number))
        assert_close(
            found, expected[max_norm], msg=lambda text, number=number: f"{CASES[number]}: {text}"
        )
        ps.destroy_model_parallel()


def test_deepspeed_steps_saves_and_resumes_as_one_process_would(tmp_path):
    expected = {max_norm: toy.train_in_one_process(max_norm) for max_norm in (None, toy.MAX_NORM)}
    run_ranks(4, every_case, tmp_path, expected, timeout=400)


@on_ranks(4, timeout=300)
def test_layouts_that_deepspeed_would_train_wrongly_are_refused(rank):
    deepspeed, adapter = load_deepspeed(rank), ps.compat.deepspeed_mpu
    for layout, mpus, message in [
        (CP, [ps], "cp=2.*compat.deepspeed_mpu"),
        ({"pipeline_model_parallel_size": 2}, [ps, adapter], "pp=2.*layers.Pipeline"),
        ({"expert_model_parallel_size": 2}, [ps, adapter], "ep=2.*different experts"),
        (TP | {"expert_tensor_parallel_size": 1}, [ps, adapter], "etp=1"),
    ]:
        ps.initialize_model_parallel(**layout)
        for mpu in mpus:
            with pytest.raises(ps.LayoutError, match=message):
                make_engine(deepspeed, mpu, 0, None)
        ps.destroy_model_parallel()


@on_ranks(1, backend=None)
def test_the_old_accessor_names_describe_the_model_parallel_group(rank):
    assert (ps.get_model_parallel_rank(), ps.get_model_parallel_world_size()) == (0, 1)
    fake_world(13, 16)
    ps.initialize_model_parallel(2, 4)
    group = ps.get_model_parallel_group()
    assert (
        (ps.get_model_parallel_rank(), ps.get_model_parallel_world_size())
        == (group.rank(), group.size())
        == (7, 8)
    )
