"""Following a script's progress: the end of its set-up, its backward passes and its steps."""

import warnings
import weakref
from typing import Any, Protocol

import torch
from torch._dynamo.callback import on_compile_start
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle


class StepListener(Protocol):
    def on_setup_end(self) -> None: ...

    def on_gradients(self, optimizer: Optimizer | None) -> None:
        """A backward pass has ended, or `optimizer` is about to step."""

    def on_step(self, number: int) -> None:
        """An optimiser has stepped. If there are several, this is called for each."""

    def on_limit(self) -> None:
        """The script is about to go beyond its last step. If this returns, it gets one more."""


class ProgressHooks:
    """Hooks into torch, and tells `listener`.

    A step lasts until an optimiser steps for the second time. After the last one, the script runs
    up to its next pass with gradients, so that what it logs and saves is part of the run.
    """

    def __init__(self, limit: int, listener: StepListener) -> None:
        self._limit = limit
        self._listener = listener
        self._number = 0
        self._has_started = False
        self._depth = 0  # one optimiser may step another
        self._stepped: set[int] = set()  # in this step
        self._stepped_before: set[int] = set()
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._forward_hook: RemovableHandle | None = None
        self._await_pass()
        on_compile_start(self._before_compiling)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_optimizer))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer))
        self._run_backward = torch.autograd._engine_run_backward
        torch.autograd._engine_run_backward = torch.compiler.disable(self._backward)

    def _await_pass(self) -> None:
        """Hook all modules until one runs on the GPU. A lasting hook would slow them down."""
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        self._is_awaiting = True
        self._forward_hook = self._forward_hook or register_module_forward_pre_hook(self._forward)

    def _forward(self, module: torch.nn.Module, _args: object) -> None:
        # A set-up may try modules out on the CPU, or on the meta device.
        if self._may_be_pass() and any(parameter.is_cuda for parameter in module.parameters()):
            self._before_pass()

    def _before_compiling(self, *_arguments: object) -> None:
        """Take the hook away before Dynamo can trace it, and guard on it."""
        self._unhook()
        if self._may_be_pass():
            self._before_pass()

    def _may_be_pass(self) -> bool:
        """An evaluation after the last step is still part of the run."""
        return not self._has_started or torch.is_grad_enabled()

    def _backward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_pass()
        result = self._run_backward(*args, **kwargs)
        self._listener.on_gradients(None)
        return result

    def _unhook(self) -> None:
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def _before_pass(self) -> None:
        if not self._is_awaiting:
            return
        self._is_awaiting = False
        self._unhook()
        if self._has_started:
            self._listener.on_limit()
            self._limit += 1
        else:
            self._has_started = True
            self._listener.on_setup_end()

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return optimizer in self._seen

    def _before_optimizer(self, optimizer: Optimizer, *_arguments: object) -> None:
        self._seen.add(optimizer)
        self._depth += 1
        if self._depth > 1:
            return
        # By its first parameter, since a script may make a new optimiser for each step.
        key = next((id(p) for group in optimizer.param_groups for p in group["params"]), 0)
        if key in self._stepped or not self._number:
            if self._number == self._limit:
                self._await_pass()
            self._before_pass()
            self._number += 1
            self._stepped_before, self._stepped = self._stepped, set()
        self._stepped.add(key)
        self._listener.on_gradients(optimizer)

    def _after_optimizer(self, *_arguments: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._listener.on_step(self._number)
        if self._number == self._limit and self._stepped >= self._stepped_before:
            self._await_pass()
