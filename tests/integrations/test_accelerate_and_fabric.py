"""A model with TP under real accelerate and Lightning Fabric, by the manual's recipes."""

import os

import pytest
import torch
from torch.testing import assert_close

import layers
import parallel_state as ps
from tests.cluster.jobs import free_port, pose_as_rank
from tests.integrations import toy
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


def scheduled(optimizer):
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def start_accelerate():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    ps.initialize_model_parallel(tensor_model_parallel_size=2)

    def by_recipe(gpt):
        model = accelerator.prepare_model(layers.data_parallel(gpt), evaluation_mode=True)
        return model, *accelerator.prepare(*scheduled(toy.optimizer(model)))

    def by_default(gpt):
        return accelerator.prepare(gpt, *scheduled(toy.optimizer(gpt)))

    return by_recipe, by_default, accelerator.backward


def start_fabric():
    import lightning_fabric

    fabric = lightning_fabric.Fabric(accelerator="cpu", strategy="ddp", devices=4)
    fabric.launch()
    ps.initialize_model_parallel(tensor_model_parallel_size=2)

    def by_recipe(gpt):
        model = layers.data_parallel(gpt)
        optimizer, scheduler = scheduled(toy.optimizer(model))
        return model, fabric.setup_optimizers(optimizer), scheduler

    def by_default(gpt):
        optimizer, scheduler = scheduled(toy.optimizer(gpt))
        return *fabric.setup(gpt, optimizer), scheduler

    return by_recipe, by_default, fabric.backward


def train(prepare, backward):
    gpt = toy.model()
    model, optimizer, scheduler = prepare(gpt)
    for step in range(toy.STEPS):
        tokens, target = toy.batch(step)
        backward(gpt.loss(model(tokens), target).sum() / (toy.BATCH * toy.SEQUENCE))
        layers.clip_grad_norm_(gpt, toy.MAX_NORM)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return layers.full_state_dict(gpt)


@pytest.mark.parametrize("start", [start_accelerate, start_fabric])
def test_the_recipe_trains_as_one_process_and_the_default_wrapper_is_refused(start):
    port = free_port()
    expected = train(lambda gpt: (gpt, *scheduled(toy.optimizer(gpt))), torch.Tensor.backward)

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
