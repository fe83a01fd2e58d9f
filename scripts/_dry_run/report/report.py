"""`DryRunReport`, and its files."""

import json
from collections.abc import Iterator

from parallel_state import ArgumentError

from ..launch import DryRunOptions
from ..recording import RankRecording, RunResult
from .figures import Figures
from .screen import assumptions, screen_lines
from .timeline import BUBBLE, COMPUTE, HOST
from .trace import trace_of


class DryRunReport:
    """All that a dry run has found."""

    def __init__(self, options: DryRunOptions, result: RunResult) -> None:
        self.problems = result.problems
        self._options = options
        self._result = result
        self._figures = Figures(options, result)

    def lines(self) -> Iterator[str]:
        return screen_lines(self._options, self._result, self._figures)

    def write_files(self) -> None:
        """Write those of --json and --trace. With no model, the trace is empty."""
        if path := self._options.json_path:
            _write(path, json.dumps(self._as_json(), indent=2))
        if path := self._options.trace_path:
            timeline = self._figures.timeline
            activities = {} if isinstance(timeline, str) else timeline.activities
            _write(path, json.dumps(trace_of(activities, self._label_of)))

    def _label_of(self, rank: int) -> str:
        axis = self._figures.axis
        return f"rank {rank}, stage {axis.stage_of(rank)}" if axis.stages > 1 else f"rank {rank}"

    def _as_json(self) -> dict[str, object]:
        options = self._options
        return {
            "problems": self.problems,
            "world": options.world,
            "gpu": options.gpu.name,
            "gpu_memory": options.gpu.memory,
            "values": options.values,
            "ran": list(self._result.ranks),
            "assumptions": list(assumptions(options, self._result, self._figures)),
            "model": self._model_as_json(),
            "ranks": list(map(self._rank_as_json, self._figures.recordings)),
        }

    def _model_as_json(self) -> dict[str, object] | None:
        figures = self._figures
        if isinstance(figures.timeline, str):
            return None
        uses = dict(figures.uses.most_common())
        return {
            "seconds": figures.timeline.seconds,
            **{use: uses.pop(use, 0.0) for use in (COMPUTE, BUBBLE, HOST)},
            "exposed_communication": uses,
            "is_host_bound": figures.is_host_bound,
        }

    def _rank_as_json(self, recording: RankRecording) -> dict[str, object]:
        return {
            "rank": recording.rank,
            "stage": self._figures.axis.stage_of(recording.rank),
            "steps": recording.steps,
            "peak_allocated": recording.memory.allocated,
            "peak_reserved": recording.memory.reserved,
            "outside_torch": recording.outside_bytes,
            "setup_memory": recording.setup_memory._asdict(),
            "step_memory": recording.step_memory._asdict(),
            "sent_bytes": recording.sent_bytes,
            "last_step": self._figures.counts_of(recording.work)._asdict(),
        }


def _write(path: str, text: str) -> None:
    try:
        with open(path, "w") as file:
            file.write(text)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}.") from error
