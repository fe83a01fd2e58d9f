"""`StepMeter` and its report."""

import resource
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, StateError
from parallel_state._gpus import GIB, gpu_called
from parallel_state._peers import Peers
from parallel_state._validation import whole_number

from ..._index import Model, ModelIndex
from .flops import StageFlops
from .passes import PassObserver
from .stopwatch import BETWEEN_STEPS, FOR_OTHERS, FOR_STAGES, STEPS, Stopwatch

_LEAST_SHARE = 0.02  # of a step; a shorter time is not worth printing


@dataclass(frozen=True)
class StepReport:
    """The result of `StepMeter.report`, which explains the fields."""

    steps: int
    step_seconds: float
    between_seconds: float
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
        least = _LEAST_SHARE * self.step_seconds
        if self.between_seconds > least:
            parts.append(f"{1000 * self.between_seconds:,.1f} ms between steps")
        if self.pipeline_wait_seconds > least:
            parts.append(f"pipeline wait {self.pipeline_wait_seconds / self.step_seconds:.0%}")
        if self.lag_seconds > least:
            parts.append(f"slowest rank {self.slowest_rank} (+{1000 * self.lag_seconds:,.1f} ms)")
        return ", ".join(parts)


class StepMeter:
    """Measures training steps. On a GPU it records events, and the host waits only in `report`.

    FLOPs are counted as in Megatron: six for each element of a matrix that a token passes, and
    attention with half of a causal mask's scores. Packed documents count with their mean length,
    and recomputation is left out.

    Time in our collectives, DDP's and FSDP2's counts as waiting. Time in a collective of your own,
    or in a compiled one, counts as work. In a dry run, the meter times only the host.

    Example:
        meter = layers.StepMeter(model)
        with meter.step(tokens=global_batch_size * seq_len):
            ...  # the passes, and the optimiser's step
        print(meter.report())

    Args:
        model: A module, a list of pipeline chunks, or their wrappers: whichever the loop calls.
        flops_per_token: The whole model's, forward and backward. By default they are counted from
            its matrices, and from the attention modules that are ours, torch's or transformers'.
            Pass it for a model with windows, convolutions, or its own call of attention.
        peak_flops: One GPU's in a second. Those of the A100, H100, H200 and B200 are known.
    """

    def __init__(
        self, model: Model, *, flops_per_token: float | None = None, peak_flops: float | None = None
    ) -> None:
        for name, value in (("flops_per_token", flops_per_token), ("peak_flops", peak_flops)):
            if value is not None and not (isinstance(value, Real) and value > 0):
                raise ArgumentError(f"{name}={value!r} is not valid. Pass a number above 0.")
        index = ModelIndex(model)
        self._device = index.device
        self._peers = index.peers() if index.context else Peers.of(dist.group.WORLD)
        self._stages = index.coordinates.sizes["pp"]
        self._flops = StageFlops.of(index)
        if flops_per_token is not None:
            self._flops = StageFlops(flops_per_token / self._stages, 0.0)
        self._peak_flops = peak_flops or _peak_flops_of(self._device)
        self._stopwatch = Stopwatch(self._device)
        self._observer = PassObserver(index)
        self._tokens: list[int | torch.Tensor] = []  # by step

    @contextmanager
    def step(self, tokens: int | torch.Tensor) -> Iterator[None]:
        """Surround one step, on every rank.

        Args:
            tokens: Those of the global batch. A tensor is not read until `report`.
        """
        self._refuse_in_step("step")
        if isinstance(tokens, torch.Tensor) and tokens.numel() == 1:
            self._tokens.append(tokens.detach().clone())
        else:
            given = tokens.tolist() if isinstance(tokens, torch.Tensor) else tokens
            self._tokens.append(whole_number("tokens", given, least=0))
        with self._stopwatch.step(), self._observer.hooked():
            yield

    def report(self) -> StepReport:
        """Report on the steps since the last report. Every rank calls this, and gets the same.

        The result prints as one line, and has these fields.

        - `steps` is their number, and `step_seconds` the mean time of one.
        - `between_seconds` is the mean time between two steps, as for loading data or saving.
        - `tokens_per_second` is of the whole job, and leaves out the time between steps.
        - `flops_per_second` is the model's, for each rank. `mfu` is its share of the GPU's peak in
          bf16, even under FP8, or None if that peak is not known.
        - `peak_memory` is the most bytes that any rank has allocated on its GPU since torch's peak
          was last reset. On a CPU it is the peak of resident memory.
        - `pipeline_wait_seconds` is a step's wait for other stages, as a mean over the ranks.
        - `slowest_rank` is the rank that has waited least. `lag_seconds` is how much longer it has
          worked in each step than the mean of the others.
        """
        self._refuse_in_step("report")
        if not self._tokens:
            raise StateError(
                "StepMeter.report() has no steps to report. Call it after `with meter.step(...)`."
            )
        if not self._observer.passes:
            warnings.warn(
                "StepMeter has seen no forward pass, so it leaves out attention's FLOPs and DDP's "
                "waits. Give it the module that the loop calls, such as torch.compile's result.",
                stacklevel=2,
            )
        with (
            self._stopwatch.stopped() as seconds,
            self._peers.step_call("StepMeter.report()", agree_first=True),
        ):
            report = self._report_of(seconds)
        self._tokens.clear()
        self._observer.reset()
        return report

    def _report_of(self, seconds: dict[str, float]) -> StepReport:
        steps, ranks, seen = len(self._tokens), self._peers.size, self._observer
        work = seconds[STEPS] + seconds[BETWEEN_STEPS] - seconds[FOR_STAGES] - seconds[FOR_OTHERS]
        own = (
            work,
            seconds[BETWEEN_STEPS],
            seconds[FOR_STAGES],
            *self._flops,
            seen.tokens,
            seen.pairs,
        )
        means = (total / ranks for total in self._reduce(own, dist.ReduceOp.SUM))
        mean_work, between, for_stages, of_weights, of_attention, tokens, pairs = means
        peaks = work, seconds[STEPS], _peak_memory(self._device)
        most_work, in_steps, memory = self._reduce(peaks, dist.ReduceOp.MAX)
        rank = dist.get_rank() if dist.is_initialized() else 0
        (slowest,) = self._reduce([rank if work == most_work else 0], dist.ReduceOp.MAX)

        speed = sum(map(int, self._tokens)) / in_steps
        length = pairs / tokens if tokens else 0.0
        flops = speed * self._stages * (of_weights + of_attention * length) / ranks
        return StepReport(
            steps,
            step_seconds=in_steps / steps,
            between_seconds=between / steps,
            tokens_per_second=speed,
            flops_per_second=flops,
            mfu=self._peak_flops and flops / self._peak_flops,
            peak_memory=int(memory),
            pipeline_wait_seconds=for_stages / steps,
            slowest_rank=int(slowest),
            lag_seconds=(most_work - mean_work) * ranks / max(1, ranks - 1) / steps,
        )

    def _refuse_in_step(self, method: str) -> None:
        if self._stopwatch.is_in_step:
            raise StateError(
                f"StepMeter.{method}() was called inside `with meter.step(...)`. Move it out."
            )

    def _reduce(self, values: Sequence[float], op: dist.ReduceOp.RedOpType) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        return self._peers.all_reduce(tensor, op).tolist()


def _peak_flops_of(device: torch.device) -> float | None:
    gpu = gpu_called(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu and gpu.flops["bf16"]


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
