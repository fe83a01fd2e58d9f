"""`StepMeter` and its report."""

import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from parallel_state import ArgumentError, StateError, _torch_private
from parallel_state._gpus import GIB, gpu_called
from parallel_state._peers import Peers
from parallel_state._validation import whole_number
from parallel_state._waits import timing_waits, waiting

from ..._convert import is_converted
from ..._index import Model, ModelIndex
from .flops import StageFlops
from .stopwatch import Moment, Stopwatch

_STEPS, _BETWEEN_STEPS, _FOR_STAGES, _FOR_OTHERS = "steps", "between", "stages", "others"


@dataclass(frozen=True)
class StepReport:
    """The steps since a meter's last report. Every rank has the same figures.

    Attributes:
        steps: Their number.
        step_seconds: The mean time of one.
        tokens_per_second: Of the whole job.
        flops_per_second: The model's, for each rank.
        mfu: That as a share of the GPU's peak in bf16. None if the peak is not known.
        peak_memory: The most bytes that any rank has had allocated on its GPU, or resident on a
            CPU, since it started or torch's peak was reset.
        pipeline_wait_seconds: A step's time in waits for other stages, as a mean over the ranks.
        slowest_rank: The one that has worked longest, which is to say waited least.
        lag_seconds: By how much it has in each step, against the mean of the others.
    """

    steps: int
    step_seconds: float
    tokens_per_second: float
    flops_per_second: float
    mfu: float | None
    peak_memory: int
    pipeline_wait_seconds: float
    slowest_rank: int
    lag_seconds: float

    def __str__(self) -> str:
        parts = [f"{self.tokens_per_second:,.0f} tokens/s"]
        if self.mfu is not None:
            parts.append(f"MFU {self.mfu:.1%}")
        parts.append(f"peak memory {self.peak_memory / GIB:.2f} GiB")
        if self.pipeline_wait_seconds:
            parts.append(f"pipeline wait {self.pipeline_wait_seconds / self.step_seconds:.0%}")
        if self.lag_seconds:
            parts.append(f"slowest rank {self.slowest_rank} (+{1000 * self.lag_seconds:,.1f} ms)")
        return ", ".join(parts)


class StepMeter:
    """Measures training steps. On a GPU it records events, and the host waits only in `report`.

    Example:
        meter = layers.StepMeter(model)
        with meter.step(tokens=global_batch_size * seq_len):
            ...  # the passes, and the optimiser's step
        print(meter.report())

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        flops_per_token: The whole model's, forward and backward. By default they are counted from
            its matrices, and from the attention modules that are ours, torch's or transformers'.
        peak_flops: One GPU's in a second. Those of the A100, H100, H200 and B200 are known.
    """

    def __init__(
        self, model: Model, *, flops_per_token: float | None = None, peak_flops: float | None = None
    ) -> None:
        for name, value in (("flops_per_token", flops_per_token), ("peak_flops", peak_flops)):
            if value is not None and not value > 0:
                raise ArgumentError(f"{name}={value!r} is not valid. Pass a number above 0.")
        index = ModelIndex(model)
        self._chunks = index.chunks
        self._device = index.device
        self._peers = index.peers() if index.context else Peers.of(dist.group.WORLD)
        self._stages = index.coordinates.sizes["pp"]
        self._is_first_stage = index.coordinates.ranks["pp"] == 0
        # A model of our layers gets its share of a sequence, and a converted one gets all of it.
        self._splits = 1 if is_converted(index.chunks[0]) else index.coordinates.sizes["cp"]
        self._flops = StageFlops.of(index)
        if flops_per_token is not None:
            self._flops = StageFlops(flops_per_token / self._stages, 0.0)
        self._peak_flops = peak_flops or _peak_flops_of(self._device)
        modules = (module for chunk in self._chunks for module in chunk.modules())
        self._units = _torch_private.fsdp_units(modules)

        self._stopwatch = Stopwatch(self._device)
        self._last_end: Moment | None = None
        self._is_in_step = self._is_waiting = False
        self._tokens: list[int | torch.Tensor] = []  # by step
        self._seen_tokens = self._seen_pairs = 0  # in the first stage's inputs

    @contextmanager
    def step(self, tokens: int | torch.Tensor) -> Iterator[None]:
        """Surround one step, on every rank.

        Args:
            tokens: Those of the global batch. A tensor is not read until `report`.
        """
        if not isinstance(tokens, torch.Tensor):
            tokens = whole_number("tokens", tokens, least=0)
        self._refuse_in_step("step")
        self._stopwatch.collect()
        start = self._stopwatch.now()
        with self._observing():
            yield
        if self._last_end is not None:  # a slow data loader holds the others up too
            self._stopwatch.add(_BETWEEN_STEPS, self._last_end, start)
        self._last_end = self._stopwatch.now()
        self._stopwatch.add(_STEPS, start, self._last_end)
        self._tokens.append(tokens.clone() if isinstance(tokens, torch.Tensor) else tokens)

    def report(self) -> StepReport:
        """The figures of the steps since the last report. Every rank calls this."""
        self._refuse_in_step("report")
        if not (steps := len(self._tokens)):
            raise StateError(
                "StepMeter.report() has no steps to report. Call it after `with meter.step(...)`."
            )
        seconds = self._stopwatch.take_totals()
        waits = seconds[_FOR_STAGES] + seconds[_FOR_OTHERS]
        work = seconds[_STEPS] + seconds[_BETWEEN_STEPS] - waits
        own = work, seconds[_FOR_STAGES], *self._flops, self._seen_tokens, self._seen_pairs
        with self._peers.step_call("StepMeter.report()", agree_first=True):
            means = [total / self._peers.size for total in self._reduce(own, dist.ReduceOp.SUM)]
            mean_work, for_stages, of_weights, of_attention, seen_tokens, seen_pairs = means
            peaks = work, seconds[_STEPS], _peak_memory(self._device)
            most_work, in_steps, memory = self._reduce(peaks, dist.ReduceOp.MAX)
            rank = dist.get_rank() if dist.is_initialized() else 0
            (slowest,) = self._reduce([rank if work == most_work else 0], dist.ReduceOp.MAX)

        length = seen_pairs / seen_tokens if seen_tokens else 0.0
        tokens_per_second = sum(map(int, self._tokens)) / in_steps
        flops = tokens_per_second * self._stages * (of_weights + of_attention * length)
        others = max(1, self._peers.size - 1)
        self._tokens, self._seen_tokens, self._seen_pairs = [], 0, 0
        self._last_end = self._stopwatch.now()
        return StepReport(
            steps,
            step_seconds=in_steps / steps,
            tokens_per_second=tokens_per_second,
            flops_per_second=flops / self._peers.size,
            mfu=self._peak_flops and flops / self._peers.size / self._peak_flops,
            peak_memory=int(memory),
            pipeline_wait_seconds=for_stages / steps,
            slowest_rank=int(slowest),
            lag_seconds=(most_work - mean_work) * self._peers.size / others / steps,
        )

    @contextmanager
    def _observing(self) -> Iterator[None]:
        """Time the waits and see the inputs. No hook outlives the step."""
        with (
            timing_waits(self._timing_wait),
            _torch_private.surrounding_waits(self._units, partial(waiting, "FSDP2")),
            ExitStack() as stack,
        ):
            self._is_in_step = True
            stack.callback(setattr, self, "_is_in_step", False)
            hook = partial(self._after_forward, stack.enter_context(ExitStack()))
            for chunk in self._chunks:
                stack.enter_context(chunk.register_forward_hook(hook, with_kwargs=True))
            yield

    def _refuse_in_step(self, method: str) -> None:
        if self._is_in_step:
            raise StateError(
                f"StepMeter.{method}() was called inside `with meter.step(...)`. Move it out."
            )

    def _reduce(self, values: Sequence[float], op: dist.ReduceOp.RedOpType) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        return self._peers.all_reduce(tensor, op).tolist()

    @contextmanager
    def _timing_wait(self, for_stage: bool) -> Iterator[None]:
        if self._is_waiting:  # in an outer wait
            yield
            return
        self._is_waiting = True
        try:
            with self._stopwatch.interval(_FOR_STAGES if for_stage else _FOR_OTHERS):
                yield
        finally:
            self._is_waiting = False

    def _after_forward(
        self, wait: ExitStack, chunk: nn.Module, args: object, kwargs: object, output: object
    ) -> None:
        if torch.compiler.is_compiling():
            return
        if self._is_first_stage and chunk is self._chunks[0]:
            self._note_sequences(next(iter(_torch_private.tensors_within((args, kwargs))), None))
        for tensor in _torch_private.tensors_within(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(_time_end_of_pass, wait))

    def _note_sequences(self, tokens: torch.Tensor | None) -> None:
        """Take the longer of two dimensions for the sequence. A short one costs little anyway."""
        if tokens is not None and tokens.dim() > 1:
            count = tokens.shape[0] * tokens.shape[1]
            self._seen_tokens += count
            self._seen_pairs += count * max(tokens.shape[:2]) * self._splits


def _time_end_of_pass(wait: ExitStack, _grad: torch.Tensor) -> None:
    """Count the callbacks at the end of this backward pass as a wait: DDP and FSDP2 wait there."""

    def begin() -> None:
        wait.enter_context(waiting("end of the backward pass"))
        _torch_private.after_backward_pass(wait.close)  # queued now, it comes after the others

    _torch_private.after_backward_pass(begin)


def _peak_flops_of(device: torch.device) -> float | None:
    gpu = gpu_called(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu and gpu.flops["bf16"]


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
