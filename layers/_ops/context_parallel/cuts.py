"""Detecting tokens that `split_sequence` split in one way, while a layer is told of another.

A sequence is cut as a whole or document by document, and both give the same shapes. So a tensor's
cut is recorded, and found again from its views and from whatever autograd shows to be computed from
it on this rank. Of other tensors nothing is known, and nothing is refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from parallel_state import ArgumentError, _torch_private

_KEY = "parallel_state.cut"  # in the metadata of an autograd node
_MOST_NODES = 32  # enough to get from the first layer to the embedding
# Any other autograd function may move tokens between the ranks.
_LOCAL_FUNCTIONS = {f"{name}Backward" for name in ("Normalize", "_Chain", "_Drop", "_DropoutAdd")}
_FSDP_INPUTS = "RegisterPostBackwardFunctionBackward"  # its outputs are its inputs, in order

# Each tensor's `Cut`, and its version counter then. An attribute would be pickled with the tensor.
_recorded = WeakIdKeyDictionary()


class Cut(NamedTuple):
    """How a sequence of `length` tokens is cut over `ranks`."""

    length: int
    ranks: int
    bounds: torch.Tensor | None  # of the pieces that are cut one by one; None is one piece

    def record(self, x: torch.Tensor) -> torch.Tensor:
        """Note that `x` is a rank's part under this cut, and return it."""
        if not torch.compiler.is_compiling():
            _recorded[x] = self, _torch_private.writes_to(x)
            if x.grad_fn is not None:
                x.grad_fn.metadata[_KEY] = self  # type: ignore[index]  # the stubs call it a method
        return x

    @staticmethod
    def propagate(tokens: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Record the cut of `tokens` for `x`, which has a row for each token, and return `x`."""
        cut = None if torch.compiler.is_compiling() else next(_recorded_for(tokens), None)
        return x if cut is None else cut.record(x)

    def require_of(self, x: torch.Tensor, label: str) -> None:
        """Refuse `x` if it is known to be cut otherwise. The host does not wait for a GPU.

        Args:
            label: Names the layer that got it.
        """
        if self.ranks == 1 or not _torch_private.are_plain_tensors(x):
            return
        sizes = self.length, self.ranks
        found = next((cut for cut in _cuts_behind(x) if (cut.length, cut.ranks) == sizes), None)
        if found is not None and found.bounds is not self.bounds:
            _require_same_pieces(found, self, label)


@_torch_private.works_in_place  # a recomputation may not find what the first run did
def _require_same_pieces(found: Cut, told: Cut, label: str) -> None:
    """Raise unless both cuts have the same pieces, as they do if there is a single document."""
    first, *others = (cut.bounds for cut in (found, told) if cut.bounds is not None)
    if others:
        second = others[0]
        if first.is_cpu:
            first, second = second, first
        matches = first[:, None] == second.to(first.device, non_blocking=True)
        is_same = matches.any(0).all() & matches.any(1).all()
    else:
        is_same = ((first == 0) | (first == told.length)).all()

    if found.bounds is None:
        problem = "as one sequence, but cu_seqlens_q says that it cut each document"
    elif told.bounds is None:
        problem = "document by document, but no cu_seqlens_q of packed tokens to say so"
    else:
        problem = "at other boundaries than its cu_seqlens_q, or cu_seqlens_q_padded if it has that"
    message = (
        f"got tokens that split_sequence() cut {problem}. Pass the same cu_seqlens_q to both, or "
        "to neither. cu_seqlens= is for a sequence that was cut as one."
    )
    if not is_same.is_cpu:
        _torch_private.assert_on_device(is_same, f"A layer {message}")
    elif not is_same:
        raise ArgumentError(f"{label} {message}")


def _cuts_behind(x: torch.Tensor) -> Iterator[Cut]:
    """The recorded cuts of `x` and of what it is computed from, the nearest first."""
    yield from _recorded_for(x)
    for node in islice(_local_history(x), _MOST_NODES):
        if _KEY in node.metadata:
            yield node.metadata[_KEY]
        yield from _recorded_for(getattr(node, "variable", None))  # a leaf
        yield from _recorded_for(_torch_private.looked_up_indices(node))


def _recorded_for(x: torch.Tensor | None) -> Iterator[Cut]:
    for tensor in () if x is None else (x, _torch_private.base_of(x)):
        if tensor is not None and tensor in _recorded:
            cut, writes = _recorded[tensor]
            if writes == _torch_private.writes_to(tensor):
                yield cut


def _local_history(x: torch.Tensor) -> Iterator[Any]:
    """The autograd nodes before `x`, breadth first, up to those that may communicate."""
    edges: list[tuple[Any, int]] = [(x.grad_fn, x.output_nr)]
    for node, output in edges:
        if node is None:
            continue
        yield node
        name = node.name()
        is_torchs_operator = name[-1].isdigit()  # such as "AddBackward0"
        if name == _FSDP_INPUTS:
            edges.append(node.next_functions[output])
        elif (is_torchs_operator or name in _LOCAL_FUNCTIONS) and _KEY not in node.metadata:
            edges += node.next_functions
