"""Megatron trains to the same bits on our groups as on its own."""

import os
import warnings

import pytest

import parallel_state as ps
from tests.integrations.megatron_training import Run, import_megatron, put_megatron_on_the_cpu
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

# TP, PP and whether the optimiser is sharded. On four ranks, each has DP 2.
LAYOUTS = [(2, 1, True), (1, 2, True), (1, 2, False)]


def through_the_module(rank, folder):
    """Train on each layout, and load the first one's checkpoint on the last."""
    from megatron.core import mpu

    results = []
    for tp, pp, is_sharded in LAYOUTS:
        mpu.initialize_model_parallel(tp, pp)
        run = Run(tp, pp, sharded_optimizer=is_sharded)
        results.append(([run.step(0), run.step(1)], run.weights()))
        if tp == 2:
            run.save(folder)
        elif not is_sharded:
            run.load(folder)
            results.append(run.weights())
        mpu.destroy_model_parallel()
    return results


def through_collections(rank, folder):
    """All layouts at once, taking turns."""
    from megatron.core import mpu

    runs = []
    for tp, pp, is_sharded in LAYOUTS:
        groups = ps.create_context(ps.Layout(4, tp=tp, pp=pp)).process_group_collection()
        runs.append(Run(tp, pp, groups, sharded_optimizer=is_sharded))
    steps = [[run.step(number) for run in runs] for number in range(2)]
    results = [([one[place] for one in steps], run.weights()) for place, run in enumerate(runs)]
    runs[0].save(folder)
    mpu.set_data_parallel_rank(rank % 2)  # which a tied head's checkpoint asks the module for
    runs[-1].load(folder)
    assert not mpu.is_initialized() and ps.current() is None
    mpu.initialize_model_parallel(2)  # which is still possible
    return [*results, runs[-1].weights()]


def run_jobs(rank, has_stand_in, folders):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles its activations
    warnings.simplefilter("ignore")
    if has_stand_in:
        ps.compat.install_as_megatron()
    import_megatron()
    put_megatron_on_the_cpu()
    return [run_ranks(4, job, folder, fork=True) for job, folder in folders.items()]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    jobs = {through_the_module: folder / "native", through_collections: folder / "collections"}
    ((native, collections),) = run_ranks(1, run_jobs, False, jobs, backend=None, timeout=400)
    jobs = {through_the_module: folder / "stand-in"}
    ((stand_in,),) = run_ranks(1, run_jobs, True, jobs, backend=None, timeout=400)
    return {"native": native, "collections": collections, "stand-in": stand_in}


@pytest.mark.parametrize("way", ["stand-in", "collections"])
def test_losses_norms_weights_and_checkpoints_equal_those_on_its_own_groups(results, way):
    assert results[way] == results["native"]


def test_those_runs_train_and_reshard(results):
    (steps, by_tp), (_, by_pp), _, loaded = results["native"][0]
    (losses, norm), _ = steps
    assert len(losses) == 4 and 1 < norm < 100
    name = "embedding.word_embeddings.weight"
    assert loaded[name][:16] == by_tp[name] != by_pp[name][:16]
