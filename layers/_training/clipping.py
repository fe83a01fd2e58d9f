"""Clipping by the gradient norm of the whole model."""

from collections import defaultdict

import torch

from parallel_state._dtensor import local, localize
from parallel_state._errors import ArgumentError

from .inventory import Model, at_rest, gradient_of


@torch.no_grad()
def clip_grad_norm_(model: Model, max_norm: float) -> torch.Tensor:
    """Scale the gradients to a 2-norm of at most `max_norm`, and return the norm before that.

    Each element of the whole model counts once, however many ranks or stages hold it. Every rank
    calls this after the gradients are reduced, and gets the same norm. `main_grad` takes the place
    of `.grad` for a weight that accumulates there. If the norm is not finite, the gradients are
    left as they are.
    """
    if not max_norm > 0:
        raise ArgumentError(
            f"max_norm={max_norm!r} is not valid. Pass a number above 0, or math.inf to only "
            "measure."
        )
    inventory = at_rest(model)
    ties, parameters = inventory.ties(), inventory.parameters()
    grads: list[torch.Tensor] = []
    by_copies: dict[float, list[torch.Tensor]] = defaultdict(list)
    for entry in parameters:
        if (grad := gradient_of(entry.tensor)) is not None:
            held, spec = localize(grad, entry.spec)
            grads.append(local(grad))
            stages = len(ties.get(entry.name, [0])) if entry.is_named else 1
            for piece in spec.pieces:
                by_copies[inventory.copies(entry, piece) * stages].append(held[piece.in_local])

    squares = torch.zeros(
        (), dtype=torch.float64, device=parameters[0].tensor.device if parameters else "cpu"
    )
    for copies, pieces in by_copies.items():
        norms = [
            torch.linalg.vector_norm(piece, dtype=torch.promote_types(piece.dtype, torch.float32))
            for piece in pieces
        ]
        squares += torch.stack(norms).double().square().sum() / copies
    norm = inventory.reduce(squares).sqrt()
    if not any(grad.dtype == torch.float64 for grad in grads):
        norm = norm.float()
    factor = torch.where(norm.isfinite(), (max_norm / (norm + 1e-6)).clamp(max=1), 1)
    for grad in grads:
        grad.mul_(factor)
    return norm
