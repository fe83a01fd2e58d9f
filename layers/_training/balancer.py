"""`Balancer`: what a mixture of experts needs to know of the whole step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import NamedTuple

import torch

from parallel_state import AgreementError, ArgumentError, StateError
from parallel_state._groups import peers_of

from .._index import Model, ModelIndex
from .._modules import BalancingStats, MoE
from .optim import LossScale

_LOSSES = 2  # the auxiliary loss and the z-loss, which follow a layer's counts in the table
_ROUNDING = 1e-12  # of float64 sums over thousands of ranks


class Balance(NamedTuple):
    """One layer's step, over all ranks.

    Attributes:
        load: How many tokens each expert got, as int64 on the CPU.
        aux_loss: The auxiliary loss times its coefficient, as it adds to a token's mean loss.
        z_loss: The same for the z-loss.
    """

    load: torch.Tensor
    aux_loss: float
    z_loss: float


class Balancer:
    """Gives each `MoE` of a model the size of the global batch, and moves their biases.

    The balancing then depends neither on the layout nor on the microbatches. The losses act through
    the backward pass, on every pipeline stage, so they are not added to yours. Every rank makes
    one.

    Example:
        balancer = layers.Balancer(model)
        with balancer.step(tokens=global_batch_size * sequence_length):
            pipeline.step(inputs, targets)
        optimizer.step()
        balancer.update()

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
    """

    def __init__(self, model: Model) -> None:
        index = ModelIndex(model)
        index.require_layout("Balancer")
        index.whole_model_peers().agree("Balancer()")
        self._context = index.context
        names = {m: name for name, m in reversed(index.named_modules()) if isinstance(m, MoE)}
        own = list(reversed(names))
        mine = [(names[layer], layer.num_experts, layer._config.is_named) for layer in own]

        # Every layer of the model has a place in one table, so that one sum serves all.
        self._places: dict[str, slice] = {}
        self._layers: dict[MoE, slice] = {}
        self._size = 0
        named: dict[tuple[str, int], slice] = {}
        for stage, theirs in enumerate(index.stages.all_gather(mine)):
            # A name that the user gave means one layer on all stages, so its loads add up.
            earlier = dict(named)
            for number, (name, experts, is_named) in enumerate(theirs):
                place = earlier.get((name, experts)) if is_named else None
                if place is None:
                    place = self._add_place(name, experts)
                if is_named:
                    named[name, experts] = place
                if stage == index.coordinates.ranks["pp"]:
                    self._layers[own[number]] = place
        self._loss_scale = LossScale(index)
        self._last_step: torch.Tensor | None = None
        self._since_update: torch.Tensor | None = None

    @contextmanager
    def step(self, tokens: float, loss_scale: float | torch.Tensor | None = None) -> Iterator[None]:
        """A context manager around all forward passes of a step.

        Every rank enters it. At its end, the ranks add up their loads and losses.

        Args:
            tokens: The number of tokens in the global batch, without padding: what your own loss
                is divided by.
            loss_scale: What your loss is multiplied by. By default it is the scale of the model's
                `layers.GradScaler`, if that scales the loss.
        """
        count = tokens.item() if isinstance(tokens, torch.Tensor) else tokens
        if (
            isinstance(count, bool)
            or not isinstance(count, Real)
            or not 0 < float(count) < math.inf
        ):
            raise ArgumentError(
                f"tokens={tokens!r} is not valid. Pass the number of tokens in the global batch."
            )
        if any(layer._balancing_stats is not None for layer in self._layers):
            raise StateError("The model is inside a Balancer's step() already. Enter only one.")
        self._loss_scale.begin_step(loss_scale)
        tallies = {layer: self._new_tally(layer, float(count)) for layer in self._layers}
        try:
            for layer, tally in tallies.items():
                layer._balancing_stats = tally
            yield
        finally:
            for layer in tallies:
                layer._balancing_stats = None
        if self._size:
            self._add_up(tallies, 1 if loss_scale is None else loss_scale)

    @torch.no_grad()
    def update(self) -> None:
        """Move each bias towards the experts that got less than their share since the last call.

        Call it once for each step of the optimiser. It needs no other rank. The bias of a router
        whose weight is frozen stays as it is.
        """
        table = self._since_update
        self._since_update = None
        for layer, place in self._layers.items():
            if table is not None and layer.router_bias is not None and layer._moves_bias:
                counts = table[place][:-_LOSSES].to(layer.router_bias.device)
                direction = torch.sign(counts.sum() - len(counts) * counts)
                layer.router_bias.add_(direction.float(), alpha=layer.bias_update_rate)

    def report(self) -> dict[str, Balance]:
        """Say how the last step was balanced. It waits for the device, but for no other rank.

        Returns:
            For each `MoE` of any stage, by its name in `full_state_dict`, a named tuple: `load` is
                how many tokens each expert got, and `aux_loss` and `z_loss` include their
                coefficients. It is empty before the first step.
        """
        if self._last_step is None:
            return {}
        table = self._last_step.cpu()
        return {
            name: Balance(table[place][:-_LOSSES].long(), *table[place][-_LOSSES:].tolist())
            for name, place in self._places.items()
        }

    def _add_place(self, name: str, experts: int) -> slice:
        place = slice(self._size, self._size + experts + _LOSSES)
        self._size = place.stop
        if name in self._places:  # a path, which may be another layer's on another stage
            name = f"{name} ({len(self._places)})"
        self._places[name] = place
        return place

    def _new_tally(self, layer: MoE, tokens: float) -> BalancingStats:
        device = layer.router_weight.device
        counts = torch.zeros(layer.num_experts, dtype=torch.int64, device=device)
        losses = counts.new_zeros(_LOSSES, dtype=torch.float64)
        return BalancingStats(tokens, self._loss_scale.apply, counts, losses)

    def _add_up(self, tallies: dict[MoE, BalancingStats], loss_scale: float | torch.Tensor) -> None:
        """In float64, which holds any count exactly."""
        device = next((tally.counts.device for tally in tallies.values()), torch.device("cpu"))
        table = torch.zeros(self._size, dtype=torch.float64, device=device)
        for layer, tally in tallies.items():
            table[self._layers[layer]] = torch.cat([tally.counts.double(), tally.losses])
        uses = [self._loss_scale.is_assumed, self._loss_scale.scaler_in_use() is not None]
        scaler_uses = torch.tensor(uses, device="cpu").to(table, non_blocking=True)
        table = torch.cat([table, _moments_of_scale(tallies, loss_scale, device), scaler_uses])
        peers = peers_of(self._context)
        with peers.step_call("Balancer.step()"):
            table = peers.all_reduce(table)
        table, sums = table.split([self._size, len(table) - self._size])
        _require_one_scale(sums, tallies)
        self._last_step = table
        self._since_update = table if self._since_update is None else self._since_update + table


def _moments_of_scale(
    tallies: dict[MoE, BalancingStats], loss_scale: float | torch.Tensor, device: torch.device
) -> torch.Tensor:
    """Their sums over ranks show whether all that have a layer weigh the losses alike."""
    powers = torch.arange(3, dtype=torch.float64, device=device)
    tally = next(iter(tallies.values()), None)
    if tally is None:
        return torch.zeros_like(powers)
    return (torch.ones_like(powers) * loss_scale / tally.tokens) ** powers


def _require_one_scale(sums: torch.Tensor, tallies: dict[MoE, BalancingStats]) -> None:
    count, total, squares, assumed_scaler, used_scaler = sums.tolist()
    if assumed_scaler and not used_scaler:
        raise StateError(
            "The model has a layers.GradScaler, so earlier stages have scaled their balancing "
            "losses, but the last stage did not call its scale(). Call it in loss_fn, make the "
            "scaler with enabled=False, or pass your own factor to Balancer.step() as loss_scale=."
        )
    if count * squares > total**2 * (1 + _ROUNDING):
        here = next((f", where this rank has tokens={t.tokens:g}" for t in tallies.values()), "")
        raise AgreementError(
            f"Ranks passed different tokens or loss_scale to Balancer.step(){here}. Pass the "
            "count of the global batch on all, and not each rank's own."
        )
