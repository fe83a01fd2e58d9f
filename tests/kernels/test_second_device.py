"""A training step on a device that is not the CPU, and has no values.

An operation that mixes its tensors with the CPU's fails, and so does anything that would wait for a
value. The backward pass runs on a thread of its own, as it does for CUDA.
"""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp8
import layers
import parallel_state as ps
from fp8._casts.trial import run_trial
from layers._backends import vendor
from layers._backends.triton import backend as triton_backend
from layers._backends.triton import trials
from layers._backends.triton.kernels import launching
from tests.marks import slow
from tests.ranks import on_ranks

from .common import RECIPES

DEVICE = "npy:0"


class RefuseCopiesToTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        reads, writes = (
            {x.device.type for x in tree_leaves(t) if torch.is_tensor(x)} for t in (args, result)
        )
        assert not ("npy" in reads and "cpu" in writes), f"{func} copies to the host"
        return result


def on_the_second_device(launched):
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npy")
    torch.npy.get_amp_supported_dtype = lambda: [torch.bfloat16]  # a checkpoint asks

    def launch(kernel, programs, device, args, warps):
        assert (
            {str(x.device) for x in tree_leaves(args) if torch.is_tensor(x)}
            == {str(device)}
            == {DEVICE}
        )
        launched.add(kernel.__name__)

    stack = ExitStack()
    for manager in (
        mock.patch.object(vendor, "DEVICE_TYPE", "npy"),
        mock.patch.object(torch, "get_device_module", return_value=mock.Mock()),
        mock.patch.object(launching, "run", launch),
        mock.patch.object(trials, "fault_of", return_value=None),
        mock.patch.object(triton_backend, "are_plain_tensors", return_value=True),
        mock.patch("fp8._casts.products.has_fp8_cores", return_value=True),
        FakeTensorMode(allow_non_fake_inputs=True),
        RefuseCopiesToTheHost(),
    ):
        stack.enter_context(manager)
    return stack


def train(backend, recipe, managed, loss_hook=lambda loss: loss):
    model = layers.GPT(48, 32, 2, 2, dropout=0.1, recompute=True, device=DEVICE, backend=backend)
    manager = fp8.Fp8Manager(model, recipe) if managed else None
    pipeline = layers.Pipeline(
        model, lambda *args: loss_hook(model.loss(*args).sum()), microbatches=2, cache_weights=True
    )
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    batches = [torch.zeros(16, 2, dtype=torch.int64, device=DEVICE)] * 2
    for step in range(2):
        with fp8.autocast(recipe is not None, recipe=recipe):
            loss = pipeline.step(batches, batches, step=step)
        norm = layers.clip_grad_norm_(model, 1.0)
        optimizer.step()
        if manager is not None:
            manager.update()
    assert {str(x.device) for x in (loss, norm, *(p.grad for p in model.parameters()))} == {DEVICE}


@pytest.mark.parametrize("backend", [slow("torch"), "triton"])
@on_ranks(1, backend=None, timeout=300)
def test_a_step_leaves_nothing_on_the_cpu_and_never_waits(rank, backend):
    launched = set()
    ps.manual_seed(0)
    with on_the_second_device(launched):
        for recipe in RECIPES.values():
            train(backend, recipe, managed=False)
        train(backend, RECIPES["delayed"], managed=True)
    assert (
        launched >= {"_cast", "_forward", "_dropout_add", "_rotate", "_sums"}
        if backend == "triton"
        else not launched
    )


@on_ranks(1, backend=None)
def test_the_second_device_would_notice(rank):
    with on_the_second_device(set()):
        with pytest.raises(RuntimeError, match="two different devices|same device"):
            train("torch", None, False, lambda loss: loss * torch.ones(1))
        with pytest.raises(DataDependentOutputException):
            train("torch", None, False, lambda loss: loss * loss.item())
        with pytest.raises(AssertionError, match="copies to the host"):
            train("torch", None, False, lambda loss: loss.cpu())


@on_ranks(1, backend=None, timeout=60)
def test_a_kernels_check_can_differentiate_while_the_devices_autograd_thread_waits_for_it(rank):
    def trial():
        with mode:
            x = torch.ones(2, device=DEVICE, requires_grad=True)
            return str(torch.autograd.grad(x.sin().sum(), x)[0].device)

    with on_the_second_device(set()):
        x, verdicts = torch.ones(2, device=DEVICE, requires_grad=True), []
        mode = x.fake_mode
        x.register_hook(lambda _: verdicts.append(run_trial(trial)))
        x.sin().sum().backward()
    assert verdicts == [DEVICE]
