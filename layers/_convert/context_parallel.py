"""Context parallelism for transformers' causal language models, which are given whole sequences."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from parallel_state import ArgumentError, LayoutError
from parallel_state._groups import Coordinates

from .._ops import gather_from_sequence_parallel_region, positions, split_sequence
from . import transformers_private
from .attention import CurrentSequences, WholeSequences
from .conversion import Conversion
from .operations import Forward

_LAYER_TYPES = {"full_attention", "sliding_attention"}
# Tensors that the model may be given. Any other one may have a value for each token.
_KNOWN_INPUTS = {"input_ids", "inputs_embeds", "position_ids", "attention_mask"}
_KNOWN_INPUTS |= {"labels", "shift_labels", "num_items_in_batch"}


def plan_context_parallel(conversion: Conversion, sequences: CurrentSequences) -> None:
    model: Any = transformers_private.language_model_in(conversion.model)
    if (problem := _obstacle(conversion, model)) is not None:
        raise LayoutError(
            f"cp={conversion.sizes['cp']} cannot split the sequences of "
            f"{type(conversion.model).__name__}: {problem}. Use cp=1."
        )
    decoder = next(one for one in model.modules() if conversion.stack in one.children())
    others = set(decoder.modules()) - set(model.get_input_embeddings().modules())
    needs_positions = any(isinstance(module, nn.Embedding) for module in others)
    split = _ContextSplit(conversion.coordinates, sequences, needs_positions)
    conversion.override(model, split.forward)
    for module in model.modules():
        rope_type = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope_type or "longrope" in rope_type:
            conversion.override(module, split.rotary_forward)


def _obstacle(conversion: Conversion, model: Any) -> str | None:
    """Why the model may mix its tokens elsewhere than in attention that we can take over."""
    if model is None or not transformers_private.has_causal_loss(model):
        return "it is not a causal language model of transformers' that uses its loss_function"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return "it takes no position_ids"
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(layer_types) - _LAYER_TYPES):
        return f"it has layers of the type {others[0]!r}"
    for layer in conversion.require_stack("Context parallelism"):
        inside = list(layer.modules())
        if convolution := next((one for one in inside if isinstance(one, nn.Conv1d)), None):
            return f"{conversion.name_of(convolution)} is a convolution along the sequence"
        if not any(map(transformers_private.uses_attention_interface, inside)):
            return f"{conversion.name_of(layer)} does not use transformers' attention interface"
    return None


def own_tokens(x: torch.Tensor, coordinates: Coordinates, padding: int = 0) -> torch.Tensor:
    """This rank's part of [batch, sequence, ...], after padding at the end, which no token sees."""
    return split_sequence(_padded(x, coordinates, padding), 1, context=coordinates.context)


def _padded(x: torch.Tensor, coordinates: Coordinates, padding: int) -> torch.Tensor:
    extra = -x.shape[1] % (2 * coordinates.sizes["cp"])
    return F.pad(x, (0, 0) * (x.dim() - 2) + (0, extra), value=padding) if extra else x


class _ContextSplit:
    """Splits a model's inputs among the context-parallel ranks, and gathers its logits.

    Args:
        needs_positions: The model has a table of positions, and may number them in its own way.
    """

    def __init__(
        self, coordinates: Coordinates, sequences: CurrentSequences, needs_positions: bool
    ) -> None:
        self._coordinates = coordinates
        self._sequences = sequences
        self._needs_positions = needs_positions

    def forward(self, _: nn.Module, forward: Forward, /, **kwargs: Any) -> Any:
        self._check(kwargs)
        name = "inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"
        tokens = kwargs[name]
        whole = self._describe(tokens, kwargs.get("position_ids"), kwargs.get("attention_mask"))
        kwargs[name] = own_tokens(tokens, self._coordinates)
        kwargs["position_ids"] = own_tokens(whole.position_ids, self._coordinates)
        kwargs["attention_mask"] = torch.ones_like(kwargs["position_ids"]).expand(len(tokens), -1)
        self._sequences.value = whole
        try:
            output = forward(**kwargs)
        finally:
            self._sequences.value = None
        if kwargs.get("labels") is None:
            output.logits = self._gathered(output.logits)[:, : tokens.shape[1]].contiguous()
        return output

    def rotary_forward(
        self, _: nn.Module, forward: Forward, x: Any, position_ids: Any, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, ...]:
        """Rotary angles whose frequencies depend on the last position, which one rank holds."""
        whole = self._sequences.value
        last = (position_ids if whole is None else whole.position_ids).amax(1, keepdim=True)
        angles = forward(x, torch.cat([position_ids, last], 1), *args, **kwargs)
        return tuple(one[:, :-1] for one in angles)

    def _check(self, kwargs: dict[str, Any]) -> None:
        unknown = [k for k, v in kwargs.items() if torch.is_tensor(v) and k not in _KNOWN_INPUTS]
        mask = kwargs.get("attention_mask")
        if mask is not None and not (torch.is_tensor(mask) and mask.dim() == 2):
            unknown.append("an attention_mask other than [batch, sequence]")
        if unknown or kwargs.get("logits_to_keep"):
            raise ArgumentError(
                f"The model is given {unknown[0] if unknown else 'logits_to_keep'}, which context "
                "parallelism cannot split. Leave it out: position_ids describe packed documents."
            )
        if self._needs_positions and kwargs.get("position_ids") is None:
            raise ArgumentError(
                "The model may look up its positions in a table, which under context parallelism "
                "it cannot number itself. Pass position_ids."
            )

    def _describe(
        self, tokens: torch.Tensor, position_ids: torch.Tensor | None, mask: torch.Tensor | None
    ) -> WholeSequences:
        """As in transformers, positions that start again mean packing only if there is no mask."""
        is_given = position_ids is not None
        if position_ids is None:
            position_ids = torch.arange(tokens.shape[1], device=tokens.device)[None]
        pad = partial(_padded, coordinates=self._coordinates, padding=0)
        if mask is not None:
            return WholeSequences(pad(position_ids), ~pad(mask).bool()[:, None, None], None)
        if not is_given:
            return WholeSequences(pad(position_ids), None, None)

        starts = pad(F.pad(position_ids.diff() != 1, (1, 0)))
        if not starts.any():
            return WholeSequences(pad(position_ids), None, None)
        if len(starts) == 1:
            inner = starts[0].nonzero().flatten().cpu()
            return WholeSequences(pad(position_ids), None, F.pad(inner, (1, 0)))
        document = starts.cumsum(1)[:, None]  # the samples' boundaries differ, so it takes a mask
        return WholeSequences(pad(position_ids), document[..., None] != document[:, :, None], None)

    def _gathered(self, logits: torch.Tensor) -> torch.Tensor:
        """The whole sequence's logits, for a loss that every rank computes alike."""
        ranks = self._coordinates.sizes["cp"]
        group = self._coordinates.group("cp")
        parts = gather_from_sequence_parallel_region(logits.transpose(0, 1), False, group)
        order = [positions(len(parts), ranks, rank, logits.device) for rank in range(ranks)]
        return parts[torch.cat(order).argsort()].transpose(0, 1)
