"""`Balancer`: balancing the load of a mixture of experts over the whole global batch."""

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
    """How evenly one `MoE` spread the tokens of one step, over all ranks.

    Attributes:
        load: How many tokens each expert got, as int64 on the CPU.
        aux_loss: The auxiliary loss times its coefficient, as it adds to a token's mean loss.
        z_loss: The z-loss times its coefficient.
    """

    load: torch.Tensor
    aux_loss: float
    z_loss: float


class Balancer:
    """Gives each `MoE` of a model the size of the global batch, and updates its router's bias.

    The balancing then depends neither on the layout nor on the microbatches. The losses act through
    the backward pass, on every pipeline stage, so they are not added to yours. Every rank makes a
    balancer. A layer that is tied across pipeline stages has one load and one bias.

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

        # Every layer of the model has a slice of one table, so that one all-reduce serves all.
        self._slices: dict[str, slice] = {}
        self._layers: dict[MoE, slice] = {}
        self._size = 0
        named: dict[tuple[str, int], slice] = {}
        for stage, theirs in enumerate(index.stages.all_gather(mine)):
            # A name that the user gave means one layer on all stages, so its loads add up.
            earlier = dict(named)
            for number, (name, experts, is_named) in enumerate(theirs):
                columns = earlier.get((name, experts)) if is_named else None
                if columns is None:
                    columns = self._add_slice(name, experts)
                if is_named:
                    named[name, experts] = columns
                if stage == index.coordinates.ranks["pp"]:
                    self._layers[own[number]] = columns
        self._loss_scale = LossScale(index)
        self._last_step: torch.Tensor | None = None
        self._since_update: torch.Tensor | None = None

    @contextmanager
    def step(self, tokens: float, loss_scale: float | torch.Tensor | None = None) -> Iterator[None]:
        """Collect the experts' loads and losses. A context manager around a step's forward passes.

        Every rank enters it. At its end, the ranks add up their loads and losses.

        Args:
            tokens: The number of tokens in the global batch, without padding: what your own loss
                is divided by.
            loss_scale: What your loss is multiplied by. By default it is the scale of the model's
                `layers.GradScaler`, if that scales the loss. Torch's own `GradScaler` knows no
                model, so it needs `loss_scale=scaler.get_scale()`, or its `step` raises.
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
        by_layer = {layer: self._new_stats(layer, float(count)) for layer in self._layers}
        try:
            for layer, stats in by_layer.items():
                layer._balancing_stats = stats
            yield
        finally:
            for layer in by_layer:
                layer._balancing_stats = None
        if self._size:
            self._sum_over_ranks(by_layer, float(count), 1 if loss_scale is None else loss_scale)

    @torch.no_grad()
    def update(self) -> None:
        """Move each router's bias towards the experts that got too few tokens since last time.

        Call it once for each step of the optimiser. It needs no other rank. The bias of a router
        whose weight is frozen stays as it is. The counts are exact, and leave out evaluation and
        recomputation. A step that a `GradScaler` skipped counts too.
        """
        table = self._since_update
        self._since_update = None
        for layer, columns in self._layers.items():
            if table is not None and layer.router_bias is not None and layer._moves_bias:
                counts = table[columns][:-_LOSSES].to(layer.router_bias.device)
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
            name: Balance(table[columns][:-_LOSSES].long(), *table[columns][-_LOSSES:].tolist())
            for name, columns in self._slices.items()
        }

    def _add_slice(self, name: str, experts: int) -> slice:
        columns = slice(self._size, self._size + experts + _LOSSES)
        self._size = columns.stop
        if name in self._slices:  # a path, which may be another layer's on another stage
            name = f"{name} ({len(self._slices)})"
        self._slices[name] = columns
        return columns

    def _new_stats(self, layer: MoE, tokens: float) -> BalancingStats:
        device = layer.router_weight.device
        counts = torch.zeros(layer.num_experts, dtype=torch.int64, device=device)
        losses = counts.new_zeros(_LOSSES, dtype=torch.float64)
        return BalancingStats(tokens, self._loss_scale.apply, counts, losses)

    def _sum_over_ranks(
        self, by_layer: dict[MoE, BalancingStats], tokens: float, loss_scale: float | torch.Tensor
    ) -> None:
        """All-reduce the step's counts and losses, in float64, which holds any count exactly."""
        device = next((stats.counts.device for stats in by_layer.values()), torch.device("cpu"))
        table = torch.zeros(self._size, dtype=torch.float64, device=device)
        for layer, stats in by_layer.items():
            table[self._layers[layer]] = torch.cat([stats.counts.double(), stats.losses])
        uses = [self._loss_scale.is_assumed, self._loss_scale.scaler_in_use() is not None]
        scaler_uses = torch.tensor(uses, device="cpu").to(table, non_blocking=True)
        # The sums of these moments show whether all ranks that have a layer weigh the losses alike.
        powers = torch.arange(3, dtype=torch.float64, device=device)
        moments = (torch.ones_like(powers) * loss_scale / tokens) ** powers
        table = torch.cat([table, moments if by_layer else torch.zeros_like(powers), scaler_uses])
        peers = peers_of(self._context)
        with peers.step_call("Balancer.step()"):
            table = peers.all_reduce(table)
        table, sums = table.split([self._size, len(table) - self._size])
        _require_one_scale(sums, tokens if by_layer else None)
        self._last_step = table
        self._since_update = table if self._since_update is None else self._since_update + table


def _require_one_scale(sums: torch.Tensor, tokens: float | None) -> None:
    """Raise if ranks have scaled their losses differently. `tokens` is None with no layer here."""
    count, total, squares, assumed_scaler, used_scaler = sums.tolist()
    if assumed_scaler and not used_scaler:
        raise StateError(
            "The model has a layers.GradScaler, so earlier stages have scaled their balancing "
            "losses, but the last stage did not call its scale(). Call it in loss_fn, make the "
            "scaler with enabled=False, or pass your own factor to Balancer.step() as loss_scale=."
        )
    if count * squares > total**2 * (1 + _ROUNDING):
        here = "" if tokens is None else f", where this rank has tokens={tokens:g}"
        raise AgreementError(
            f"Ranks passed different tokens or loss_scale to Balancer.step(){here}. Pass the "
            "count of the global batch on all, and not each rank's own."
        )
