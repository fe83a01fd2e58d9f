"""A model with TP under real accelerate and Lightning Fabric, by the manual's recipes."""

import os

import pytest
from torch.testing import assert_close

import layers
import parallel_state as ps
from tests.cluster.jobs import free_port, pose_as_rank
from tests.integrations import toy
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


def start_accelerate():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    ps.initialize_model_parallel(tensor_model_parallel_size=2)

    def by_recipe(gpt):
        model = accelerator.prepare_model(layers.data_parallel(gpt), evaluation_mode=True)
        return model, accelerator.prepare(toy.optimizer(model))

    return by_recipe, lambda gpt: accelerator.prepare(gpt, toy.optimizer(gpt)), accelerator.backward


def start_fabric():
    import lightning_fabric

    fabric = lightning_fabric.Fabric(accelerator="cpu", strategy="ddp", devices=4)
    fabric.launch()
    ps.initialize_model_parallel(tensor_model_parallel_size=2)

    def by_recipe(gpt):
        model = layers.data_parallel(gpt)
        return model, fabric.setup_optimizers(toy.optimizer(model))

    return by_recipe, lambda gpt: fabric.setup(gpt, toy.optimizer(gpt)), fabric.backward


def train(prepare, backward):
    gpt = toy.model()
    model, optimizer = prepare(gpt)
    for step in range(toy.STEPS):
        tokens, target = toy.batch(step)
        backward(gpt.loss(model(tokens), target).sum() / (toy.BATCH * toy.SEQUENCE))
        layers.clip_grad_norm_(gpt, toy.MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return layers.full_state_dict(gpt)


@pytest.mark.parametrize("start", [start_accelerate, start_fabric])
def test_the_recipe_trains_as_one_process_and_the_default_wrapper_is_refused(start):
    port, expected = free_port(), toy.train_in_one_process(toy.MAX_NORM)

    def body(rank):
        pose_as_rank(rank, 4, port, LOCAL_WORLD_SIZE=4, GROUP_RANK=0, TORCHELASTIC_RUN_ID="test")
        os.environ["OMP_NUM_THREADS"] = "1"
        by_recipe, by_default, backward = start()
        assert_close(train(by_recipe, backward), expected)
        with pytest.raises(
            ps.AgreementError, match=r"(DDP|DistributedDataParallel).*data_parallel\("
        ):
            train(by_default, backward)

    run_ranks(4, body, backend=None, timeout=200)
