"""`InferenceParams`: the keys and values that attention keeps between the steps of decoding."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F

from parallel_state import ArgumentError, LayoutError, StateError
from parallel_state._torch_private import AutogradContext, never_compiled
from parallel_state._validation import whole_number

from ..._ops import CAUSAL, NO_WINDOW, Visibility
from ..base import Layer
from .masks import Boundaries, Masking, check_window
from .value_checks import refuse_if


class InferenceParams:
    """A KV cache for all attention layers of a model, with Transformer Engine's interface.

    Before each forward pass, `pre_step` says which sequences the batch holds. A layer allocates its
    part when it first runs, for this rank's KV heads and in the dtype that it computes in.
    `copy.deepcopy` gives a cache with the same sequences, for the same layers.

    The results are those of a whole pass, with these rules:

    - A token never sees those of later steps. Under "no_mask" it sees all of its own step.
    - `rotary_pos_emb` starts at position 0 in every step. A bias has rows for the new tokens alone.
    - A layer runs once in a step. So each microbatch of `Pipeline.predict` needs its own cache, in
      `kwargs`.
    - The cache is never in FP8. Under current scaling, a scale depends on the step's tokens, so the
      results differ from a whole pass's by FP8's rounding.
    - Cross-attention computes its keys and values again in each step, and can have no causal mask,
      window or ALiBi.
    - Context parallelism, `attention_mask`, padding between packed sequences and a backward pass
      are refused.

    Example:
        cache = layers.InferenceParams(max_batch_size=2, max_sequence_length=512)
        cache.pre_step({"first": 7, "second": 4})  # two prompts, padded on the right
        y = layer(x, rotary_pos_emb=angles, inference_params=cache)

    Args:
        max_batch_size: The most sequences in a step.
        max_sequence_length: The most tokens of one sequence, with its prompt.
        num_heads_kv, head_dim_k, dtype, head_dim_v, max_ctx_len, qkv_format: Unused, since the
            layers know them.
        is_paged, total_num_pages, page_size, custom_cache_manager: Paging is not implemented, so
            the first must be False and the last None.

    Attributes:
        sequences: Each sequence's length after this step, by its id.
        sequences_pre_step: Its length before this step.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: None = None,
    ) -> None:
        if is_paged or custom_cache_manager is not None:
            raise ArgumentError(
                "InferenceParams does not implement Transformer Engine's is_paged=True or "
                "custom_cache_manager. Leave them out: only the memory that it takes will differ."
            )
        self.max_batch_size = whole_number("max_batch_size", max_batch_size)
        self.max_sequence_length = whole_number("max_sequence_length", max_sequence_length)
        self.is_paged = False
        self._by_layer: WeakKeyDictionary[Layer, _LayerCache] = WeakKeyDictionary()
        self._steps = 0
        self.reset()

    def reset(self) -> None:
        """Forget all sequences, and keep the memory."""
        self.sequences: dict[Hashable, int] = {}
        self.sequences_pre_step: dict[Hashable, int] = {}
        self._step: DecodingStep | None = None

    def allocate_memory(self, layer_number: int) -> None:
        """Do nothing, whatever the `layer_number`: each layer allocates its own part."""

    def pre_step(self, step_dict: Mapping[Hashable, int]) -> None:
        """Describe the next forward pass.

        Args:
            step_dict: Each sequence's number of new tokens, by an id of yours and in the order of
                the batch. Sequences may begin and change places in any step. One that is left out
                has ended, and its id may be used again.
        """
        if not isinstance(step_dict, Mapping) or not 0 < len(step_dict) <= self.max_batch_size:
            raise ArgumentError(
                f"step_dict={step_dict!r} is not valid. Pass a dictionary of 1 to max_batch_size="
                f"{self.max_batch_size} sequences, with each one's number of new tokens."
            )
        counts = [whole_number(f"step_dict[{key!r}]", n) for key, n in step_dict.items()]
        before = {key: self.sequences.get(key, 0) for key in step_dict}
        after = {key: before[key] + count for key, count in zip(step_dict, counts, strict=True)}
        for key, length in after.items():
            if length > self.max_sequence_length:
                raise ArgumentError(
                    f"Sequence {key!r} would have {length} tokens, but max_sequence_length="
                    f"{self.max_sequence_length}. End it, or make a longer cache."
                )
        old_rows = {key: row for row, key in enumerate(self.sequences)}
        sources = [old_rows.get(key, row) for row, key in enumerate(step_dict)]
        self._steps += 1
        self._step = DecodingStep(self._steps, list(before.values()), counts, sources)
        self.sequences_pre_step, self.sequences = before, after

    def get_seqlens_pre_step(self) -> torch.Tensor:
        """The position of each sequence's first new token, as [sequences] on the CPU."""
        return torch.tensor(list(self.sequences_pre_step.values()), dtype=torch.int32, device="cpu")

    def _part_of(self, layer: Layer, step: DecodingStep, new: list[torch.Tensor]) -> _LayerCache:
        """The part for a layer that is about to store these `new` keys and values."""
        k = new[0]
        cache = self._by_layer.get(layer)
        last_step = 0 if cache is None else cache.last_step
        if last_step == step.number:
            raise StateError(
                f"{layer._label} has already run in this step. Call pre_step() before each forward "
                "pass. A layer that runs twice in a pass needs an InferenceParams for each run."
            )
        if any(step.starts) and (cache is None or last_step != step.number - 1):
            raise StateError(
                f"{layer._label} did not run in the last step, so it lacks earlier keys. Run the "
                "whole model after each pre_step(), or call reset() and start again."
            )
        if cache is None or (not any(step.starts) and not cache.can_hold(k)):
            sizes = self.max_sequence_length, self.max_batch_size
            with torch.inference_mode(False):  # or no later step could run outside that mode
                buffers = [x.new_zeros(*sizes, *x.shape[2:]) for x in new]
            cache = self._by_layer[layer] = _LayerCache(buffers)
        if not cache.can_hold(k):
            raise ArgumentError(
                f"{layer._label} has keys of {k.dtype} on {k.device}, unlike those in its cache. "
                "Keep one precision and device until the sequences end."
            )
        return cache


@never_compiled  # the lengths change in every step
def attend_with_cache(
    layer: Layer,
    attend: Callable[..., torch.Tensor],
    cache: InferenceParams,
    masking: Masking,
    inputs: tuple[torch.Tensor, ...],
    is_packed: bool,
) -> torch.Tensor:
    """Call `attend(visibility, q, k, v)` with the new queries, and all keys and values so far."""
    if masking.attention_mask is not None or masking.boundaries.cu_seqlens is not None:
        raise ArgumentError(
            f"{layer._label} got inference_params, and attention_mask or cu_seqlens too. Pad the "
            "sequences on the right, and give their lengths to pre_step() instead."
        )
    step = DecodingStep.of(cache, layer)
    if is_packed:
        step.require_boundaries(masking.boundaries)
    q, *new = (step.by_sequence(x, is_packed) for x in inputs)
    part = cache._part_of(layer, step, new)
    y = attend(step.visibility(masking.window().window), q, *part.write(step, new))
    part.last_step = step.number  # only now, so that a call that was refused can be made again
    if torch.is_grad_enabled():
        y = _RefuseBackward.apply(y, *new)
    return step.like_input(y, inputs[0], is_packed)


def require_no_diagonal(layer: Layer, mask_type: str, window: object, bias_type: str) -> None:
    """Refuse cross-attention that depends on where a step's queries lie in their sequences."""
    # The window (-1, 0) is ignored unless the mask type is causal.
    has_window = check_window("window_size", window) not in (None, (-1, -1), (-1, 0))
    if "causal" in mask_type or has_window or bias_type == "alibi":
        raise ArgumentError(
            f"{layer._label} got inference_params, with the mask type {mask_type!r}, the window "
            f"{window} and the bias type {bias_type!r}. Cross-attention on new tokens alone can "
            "have no causal mask, window or ALiBi. Pass the rows of a mask or a bias instead."
        )


class _RefuseBackward(torch.autograd.Function):
    """The identity on attention's result, as a function of the new keys and values too."""

    @staticmethod
    def forward(ctx: AutogradContext, y: torch.Tensor, *_new: torch.Tensor) -> torch.Tensor:
        return y.detach()

    @staticmethod
    def backward(ctx: AutogradContext, *_grads: torch.Tensor) -> None:
        raise StateError(
            "A backward pass has reached attention that ran with inference_params, but cached keys "
            "have no gradients. Train on whole sequences, with no cache."
        )


@dataclass
class _LayerCache:
    buffers: list[torch.Tensor]  # keys and values, as [position, row, KV heads, head size]
    last_step: int = 0  # the last step that the layer has finished
    last_move: int = 0  # the step for which the rows are in order

    def can_hold(self, k: torch.Tensor) -> bool:
        return (k.dtype, k.device) == (self.buffers[0].dtype, self.buffers[0].device)

    def write(self, step: DecodingStep, new: list[torch.Tensor]) -> list[torch.Tensor]:
        """Store the step's keys and values, and return all of them so far, with padding."""
        if self.last_move != step.number:
            self.last_move = step.number
            for buffer in self.buffers:
                step.move_rows(buffer)
        return [step.write(x.detach(), into) for x, into in zip(new, self.buffers, strict=True)]


@dataclass
class DecodingStep:
    """One forward pass's sequences. The lists have an item for each row of the batch.

    Tensors are [tokens, batch, ...]. Each row's new tokens come first, and are followed by padding.
    Packed ones are a batch of one, with one sequence's new tokens after another's.

    Attributes:
        starts: How many of the sequence's tokens are in the cache already.
        counts: How many are new.
        sources: The cache's row that holds its earlier tokens.
    """

    number: int
    starts: list[int]
    counts: list[int]
    sources: list[int]

    @classmethod
    def of(cls, cache: object, layer: Layer) -> DecodingStep:
        """The step that a layer's `inference_params` describes."""
        if not isinstance(cache, InferenceParams):
            raise ArgumentError(
                f"inference_params is a {type(cache).__module__}.{type(cache).__name__}. Pass a "
                "layers.InferenceParams."
            )
        if (cp := layer._config.coordinates.sizes["cp"]) > 1:
            raise LayoutError(
                f"{layer._label} splits its sequences over cp={cp}, but a KV cache needs whole "
                "ones. Generate with a copy under cp=1, which layers.reshard() can fill."
            )
        if cache._step is None:
            raise StateError(
                f"{layer._label} got an InferenceParams with no step. Call pre_step()."
            )
        return cache._step

    @cached_property
    def stops(self) -> list[int]:
        return [start + count for start, count in zip(self.starts, self.counts, strict=True)]

    @cached_property
    def is_uniform(self) -> bool:
        return len(set(self.starts)) == len(set(self.counts)) == 1

    def length(self, is_packed: bool) -> int:
        """How far the new tokens reach along an input's first dimension."""
        return sum(self.counts) if is_packed else max(self.counts)

    def position_ids(self, x: torch.Tensor, is_packed: bool) -> torch.Tensor:
        """The position of each token of `x` in its sequence, on the CPU. Padding gets 0."""
        self._check(x, is_packed)
        places, rows, positions = self._tokens
        ids = torch.zeros(x.shape[:2], dtype=torch.long, device="cpu")
        ids[(slice(len(rows)), 0) if is_packed else (places, rows)] = positions
        return ids

    def by_sequence(self, x: torch.Tensor, is_packed: bool) -> torch.Tensor:
        """`x` as [the most new tokens, sequences, ...]."""
        self._check(x, is_packed)
        longest, sequences = max(self.counts), len(self.counts)
        if not is_packed:
            return x[:longest, :sequences]
        places, rows, _ = self._tokens
        padded = x.new_zeros(longest, sequences, *x.shape[2:])
        padded[places, rows] = x[: len(rows), 0]
        return padded

    def like_input(self, y: torch.Tensor, given: torch.Tensor, is_packed: bool) -> torch.Tensor:
        """The inverse of `by_sequence`, with zeros where the `given` input has padding."""
        if is_packed:
            y = y[self._tokens[0], self._tokens[1]].unsqueeze(1)
        if y.shape[:2] == given.shape[:2]:
            return y
        return F.pad(y, (0, 0, 0, 0, 0, given.shape[1] - y.shape[1], 0, len(given) - len(y)))

    def require_boundaries(self, given: Boundaries) -> None:
        """Refuse boundaries of packed tokens that are not this step's."""
        bounds = given.cu_seqlens_q_padded
        if bounds is None and (bounds := given.cu_seqlens_q) is None:
            return
        ends = torch.tensor(list(accumulate(self.counts)), device="cpu")
        found = F.pad(bounds, (-1, len(ends) + 1 - len(bounds)))  # its items 1 to len(ends)
        refuse_if(
            (found != ends.to(bounds.device, non_blocking=True)).any(),
            "cu_seqlens_q or cu_seqlens_q_padded differs from the counts that pre_step() got. "
            "Pack the new tokens in that order, with no padding between the sequences.",
            may_wait=False,
        )

    def move_rows(self, buffer: torch.Tensor) -> None:
        """Move each sequence's earlier tokens to its row in this step's batch."""
        if self.sources != list(range(len(self.sources))):
            held = buffer[: max(self.starts)]
            held[:, : len(self.sources)] = held[:, self.sources]

    def write(self, new: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
        """Add `new` to `buffer`, and return the part that is in use."""
        sequences = len(self.counts)
        if self.is_uniform:
            buffer[self.starts[0] : self.stops[0], :sequences] = new
        else:
            places, rows, positions = self._tokens.to(buffer.device, non_blocking=True)
            buffer[positions, rows] = new[places, rows]
        return buffer[: max(self.stops), :sequences]

    def visibility(self, window: tuple[int, int]) -> Visibility:
        """The new queries see, within `window`, their own sequence's keys."""
        if not self.is_uniform:
            return Visibility(window, bottom_right=True, lengths=(self.counts, self.stops))
        # Without a mask, the quickest kernel can run.
        sees_all = window == CAUSAL and self.counts[0] == 1
        return Visibility(NO_WINDOW if sees_all else window, bottom_right=True)

    @cached_property
    def _tokens(self) -> torch.Tensor:
        """For each new token: its place among its sequence's new ones, its row and its position."""
        counts, starts = torch.tensor([self.counts, self.starts], device="cpu")
        rows = torch.repeat_interleave(counts)
        places = torch.arange(len(rows), device="cpu") - (counts.cumsum(0) - counts)[rows]
        return torch.stack([places, rows, places + starts[rows]])

    def _check(self, x: torch.Tensor, is_packed: bool) -> None:
        needed = self.length(is_packed), 1 if is_packed else len(self.counts)
        if len(x) < needed[0] or x.shape[1] < needed[1]:
            raise ArgumentError(
                f"pre_step() was told of {self.counts} new tokens, which take [sequence, batch] = "
                f"{list(needed)}, but the input has {list(x.shape[:2])}. Pass all of them."
            )
