"""`clip_grad_norm_`: clipping by the gradient norm of the whole model, on any layout."""

from collections import defaultdict
from functools import partial

import torch

from parallel_state import ArgumentError, _torch_private
from parallel_state._sharding import count_copies, local, localize, shard_count

from .._checks.audit import audited_call
from .._index import Entry, Model, ModelIndex, Tie
from .._ops import gradient_of, require_no_delayed_wgrads
from .data_parallel import join_missed_reductions, require_equal_passes, warn_of_averaging

_CALL = "clip_grad_norm_()"
_EPSILON = 1e-6  # torch's

_Tensors = list[torch.Tensor]


@_torch_private.never_compiled
@torch.no_grad()
def clip_grad_norm_(model: Model, max_norm: float) -> torch.Tensor:
    """Scale the whole model's gradients to a 2-norm of at most `max_norm`.

    Each element of the whole model counts once, however many ranks or stages hold it. Every rank
    calls this after the gradients are reduced, and gets the same norm. If that is not finite, the
    gradients are left as they are. Under a pipeline, the host waits for the device once.

    Example:
        if layers.clip_grad_norm_(model, 1.0).isfinite():
            optimizer.step()

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers. For a weight
            that accumulates in `main_grad`, that takes the place of `.grad`.
        max_norm: The largest norm allowed, above 0. `math.inf` only measures.

    Returns:
        The norm before clipping, as a scalar tensor.
    """
    if not max_norm > 0:
        raise ArgumentError(
            f"max_norm={max_norm!r} is not valid. Pass a number above 0, or math.inf to only "
            "measure."
        )
    index = ModelIndex(model)
    index.warn_of_unshared_ties(stacklevel=5)  # past the two decorators
    parameters = [entry.tensor for entry in index.parameters]
    require_no_delayed_wgrads(parameters, _CALL)
    join_missed_reductions(clip_grad_norm_, parameters)
    gradients = [
        (entry, grad)
        for entry, parameter in zip(index.parameters, parameters, strict=True)
        if (grad := gradient_of(parameter)) is not None
    ]
    with (
        index.peers().step_call(_CALL, agree_first=True),
        audited_call(index.chunks, index.context, _CALL, is_backward=False) as audit,
    ):
        require_equal_passes(parameters)
        audit()
        squares = index.sum_over_stages(partial(_share_of_squares, index, gradients))
        norm = index.whole_model_peers("tp_dp_cp").all_reduce(squares).sqrt()
    warn_of_averaging(index.chunks, with_ddp=False, stacklevel=4)

    by_dtype: dict[torch.dtype, _Tensors] = defaultdict(list)
    for _, grad in gradients:
        by_dtype[grad.dtype].append(grad if type(grad) is torch.Tensor else local(grad))
    if torch.float64 not in by_dtype:
        norm = norm.float()
    factor = torch.where(norm.isfinite(), (max_norm / (norm + _EPSILON)).clamp(max=1), 1)
    for alike in by_dtype.values():
        _torch_private.scale_(alike, factor)
    return norm


def _share_of_squares(
    index: ModelIndex, gradients: list[tuple[Entry, torch.Tensor]], ties: dict[str, Tie]
) -> torch.Tensor:
    """This rank's term of the squared norm: an element that n ranks hold counts 1/n on each."""
    # By how many ranks of the whole model hold a piece, and by its dtype.
    pieces: dict[tuple[float, torch.dtype], _Tensors] = defaultdict(list)
    for entry, grad in gradients:
        stages = len(ties[entry.tie].stages) if entry.tie in ties else 1
        # Most gradients are one piece, and need no slicing.
        if entry.copies and type(grad) is torch.Tensor and grad.shape == entry.spec.local_shape:
            pieces[entry.copies * stages, grad.dtype].append(grad)
            continue
        held, spec = localize(grad, entry.spec)
        for piece in spec.pieces:
            copies = count_copies(spec, piece, index.coordinates.sizes) / shard_count(entry.tensor)
            pieces[copies * stages, grad.dtype].append(held[piece.in_local])

    device = index.parameters[0].tensor.device if index.parameters else "cpu"
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for (copies, dtype), alike in pieces.items():
        norms = _torch_private.norms(alike, torch.promote_types(dtype, torch.float32))
        squares += torch.stack(list(norms)).double().square().sum() / copies
    return squares
