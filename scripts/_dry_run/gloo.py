"""Gloo's operations on one rank. They go through the matcher, so that it sees every wait of a job.

They take the place of torch's `c10d` operators wherever a group's back end for the device is Gloo.
"""

from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload

from . import stub
from .client import Client
from .collectives import REDUCTIONS, Collective, note_absent_roots, size_of
from .groups import gloo_communicator
from .operators import Args, Kernel, Kwargs, operators_with_kernel, replace_kernel

# Each operator's kind, and the names of its arguments that are sent and that are written.
_OPERATORS = {
    "allreduce_": ("all_reduce", "tensors", "tensors"),
    "reduce_": ("reduce", "tensors", "tensors"),
    "broadcast_": ("broadcast", "tensors", "tensors"),
    "allgather_": ("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": ("all_gather", "input_tensor", "output_tensor"),
    "all_gather_single_": ("all_gather", "input_tensor", "output_tensor"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor", "output_tensor"),
    "reduce_scatter_single_": ("reduce_scatter", "input_tensor", "output_tensor"),
    "gather_": ("gather", "input_tensors", "output_tensors"),
    "scatter_": ("scatter", "input_tensors", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": ("all_to_all", "input", "output"),
    "send": ("send", "tensors", ""),
    "recv_": ("recv", "", "tensors"),
    "barrier": ("barrier", "", ""),
    "monitored_barrier_": ("barrier", "", ""),
}
_REDUCTION_NAMES = {int(getattr(dist.ReduceOp, name.upper())): name for name in REDUCTIONS}


class Gloo:
    """Replaces the kernels of torch's `c10d` operators for as long as it lives."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._unfinished: set[dist.Work] = set()  # C++ does not keep their Python side alive
        self._library = torch.library.Library("c10d", "IMPL")
        for device in ("cpu", "cuda"):
            for operator in operators_with_kernel("c10d", device.upper()):
                if any(one.name == "process_group" for one in operator._schema.arguments):
                    run = partial(self._run, device)
                    replace_kernel(self._library, operator, device.upper(), run)

    def _run(
        self, device: str, operator: OpOverload, kernel: Kernel, args: Args, _kwargs: Kwargs
    ) -> object:
        given: dict[str, Any] = {
            one.name: value for one, value in zip(operator._schema.arguments, args, strict=False)
        }
        group = dist.ProcessGroup.unbox(given["process_group"])
        if not _is_gloo(group, torch.device(device)):
            if operator.overloadpacket.__name__ == "gather_":
                self._stand_in_for_absent(group, given)
            return kernel()
        if device == "cuda":  # Gloo copies to the host
            torch.cuda.current_stream().synchronize()
        with stub.plain_torch():
            collective = self._collective(operator.overloadpacket.__name__, group, given)
            work = _GlooWork(collective, args, self._unfinished)
        if not operator._schema.returns:
            work.wait()
            return None
        boxed = work.boxed()
        return boxed if len(operator._schema.returns) == 1 else (args[0], boxed)

    def _stand_in_for_absent(self, group: dist.ProcessGroup, given: dict[str, Any]) -> None:
        """Torch gathers on NCCL by receives alone, so NCCL never sees the root's own part."""
        ranks = dist.get_process_group_ranks(group)
        for rank, part in zip(ranks, stub.tensors_in(given["output_tensors"]), strict=False):
            if rank not in self._client.running:
                part.copy_(given["input_tensors"][0])

    def _collective(self, name: str, group: dist.ProcessGroup, given: dict[str, Any]) -> Collective:
        if name not in _OPERATORS:
            raise NotImplementedError(f"A dry run lacks Gloo's {name}. Use an NCCL group for it.")
        kind, sent, written = _OPERATORS[name]
        communicator = gloo_communicator(group)
        sources, targets = (stub.on_cpu(stub.tensors_in(given.get(x))) for x in (sent, written))
        if name == "alltoall_base_":
            sources = _parts(sources[0], group.size(), given["input_split_sizes"])
            targets = _parts(targets[0], group.size(), given["output_split_sizes"])
        elif sent == "input_tensor" and kind == "all_gather":
            targets = _parts(targets[0].view(-1), group.size())
        elif sent == "input_tensor":
            sources = _parts(sources[0].view(-1), group.size())
        size = ""
        if kind not in ("all_to_all", "barrier"):
            part = (sources or targets)[0]
            size = size_of(part.numel(), part.dtype)
        peer = next((given[key] for key in ("root_rank", "dst", "src") if key in given), None)
        return Collective(
            *(self._client, communicator, kind, size, sources, targets),
            reduction=_REDUCTION_NAMES[given["reduce_op"].op()] if "reduce_op" in given else None,
            peer=None if peer is None else communicator.members[peer],
            tag=given.get("tag", 0),
        )


class _GlooWork(dist.Work):
    """Launches one Gloo operation, and writes the result when it is waited for.

    Args:
        arguments: The operator's arguments, whose memory must live until then.
    """

    def __init__(self, collective: Collective, arguments: Args, unfinished: set[dist.Work]) -> None:
        super().__init__()
        self._client = collective.client
        self._number = self._client.launch([collective.operation()])
        note_absent_roots([collective], self._client)
        self._collective: Collective | None = collective
        self._arguments = arguments
        self._unfinished = unfinished
        unfinished.add(self)

    def is_completed(self) -> bool:
        return self._client.is_finished(self._number) and self.wait()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._collective is not None:
            results = self._client.wait([self._number])
            with stub.plain_torch():
                self._collective.complete(results.get(self._number, {}).get(0, {}))
            self._collective = None
            self._unfinished.discard(self)
        return True

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.wait()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(stub.tensors_in(self._arguments[0]))
        return future


def _is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    return device in group._device_types and group._get_backend(device).name() == "gloo"


def _parts(tensor: torch.Tensor, count: int, sizes: list[int] | None = None) -> list[torch.Tensor]:
    return list(tensor.split(sizes) if sizes else tensor.tensor_split(count))
