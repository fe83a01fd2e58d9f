"""`MoE`: a mixture of experts, with its router and its balancing losses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from typing_extensions import Unpack

from parallel_state import ArgumentError, ShardSpec, StateError, _torch_private
from parallel_state._recomputation import replayable
from parallel_state._sharding import whole
from parallel_state._validation import one_of, whole_number

from ..._backends import ACTIVATIONS, GATED, at_least_float32
from ..._ops import Dispatch, RouterScoring, with_loss, without_autocast
from ..attention import Boundaries
from ..base import Layer
from ..config import LayerOptions
from ..declare import equal_share_spec
from ..init import InitMethod, for_each_expert, non_negative
from ..linear_base import LinearSettings
from ..mlp import SharedExpert
from ..te_keywords import check_keywords
from .balancing import BalancingStats, count_slots, relative_loads, will_have_gradients
from .local_experts import Experts
from .placement import bias_term, dispatch_groups, joint_group
from .tokens import RouterTokens

# Takes the routed tokens, their biased scores and the chosen experts. Returns the experts to use.
RoutingHook = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class _Routing(NamedTuple):
    """The routing of one forward pass. A recomputation reuses it, whatever its own scores are."""

    experts: torch.Tensor  # [tokens, top_k]
    dispatch: Dispatch
    stats: BalancingStats | None  # None if the pass does not train, or is in no step
    loads: torch.Tensor | None  # for the auxiliary loss: `relative_loads`


class MoE(Layer):
    """A mixture of experts: a router sends each token to `top_k` MLPs, and mixes the results.

    It replaces a `LayerNormMLP`, but has no norm. The experts are split over EP, and each one over
    expert TP. No token is dropped, and an expert that got none has a gradient of zeros. Every rank
    of a stage must call it, also with no tokens, and the input must require a gradient on all of
    them or on none. Training with either loss, or with a moving bias, needs a `Balancer`.

    The default routing is Mixtral's. Qwen3-MoE sets `normalize` to its `norm_topk_prob`.
    DeepSeek-V3 has `score_function="sigmoid"`, `num_groups`, `group_top_k`, `scaling_factor`,
    `bias_update_rate` and `shared_ffn_hidden_size`. A recomputation reuses the first run's routing.

    Example:
        moe = layers.MoE(512, 1024, num_experts=8, aux_loss_coeff=0.01, name="layers.0.mlp")
        layer = layers.TransformerLayer(512, 1024, 8, mlp=moe, name="layers.0")

    Args:
        hidden_size: The size of each input and output.
        ffn_hidden_size: The size inside each expert, over all ranks.
        num_experts: The number of experts, over all ranks.
        top_k: How many experts each token goes to. Among equal scores, the lowest index wins.
        score_function: "softmax" or "sigmoid", of logits that are computed in float32 or wider.
        normalize: Scale the chosen experts' scores so that they add up to one.
        scaling_factor: Multiplies those scores, after any normalising.
        num_groups, group_top_k: Cut the experts into consecutive groups, and choose only from a
            token's best `group_top_k` of them; by default from all.
        group_score_experts: A group's score is the sum of this many of its best. DeepSeek-V3 has 2,
            and Megatron `top_k // group_top_k`.
        aux_loss_coeff: The weight of the loss that balances the experts within each sequence, which
            is Megatron's `seq_aux_loss`. A token's term is the sum, over experts, of the router's
            probability times the expert's load in that sequence, where an even load is 1. For about
            the strength of a Mixtral coefficient, multiply that by `top_k / num_layers`.
        z_loss_coeff: The weight of the loss on the square of each token's log-sum-exp.
        bias_update_rate: With a number, there is a float32 `router_bias`, which counts in the
            choice but not in the weights. `Balancer.update` moves it by this much in each step,
            unless `router_weight` is frozen.
        shared_ffn_hidden_size: The size inside one more expert, which takes every token.
        activation: As for `LayerNormMLP`.
        bias: Whether the experts' products add a learned bias.
        sequence_parallel: The layer takes and returns this rank's part of the first dimension.
        init_method: Fills the router's weight, and each expert's whole `fc1` weight.
        output_layer_init_method: Fills each expert's whole `fc2` weight.
        options: The keywords of every layer: see `Linear`.

    Attributes:
        router_weight: [experts, hidden].
        fc1_weight: This rank's shard of [experts, ffn, hidden]. A gated activation has twice the
            rows, with the gate's first.
        fc2_weight: This rank's shard of [experts, hidden, ffn].
    """

    router_weight: torch.Tensor
    router_bias: torch.Tensor | None
    fc1_weight: torch.Tensor
    fc1_bias: torch.Tensor | None
    fc2_weight: torch.Tensor
    fc2_bias: torch.Tensor | None

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_experts: int,
        *,
        top_k: int = 2,
        score_function: str = "softmax",
        normalize: bool = True,
        scaling_factor: float = 1.0,
        num_groups: int = 1,
        group_top_k: int | None = None,
        group_score_experts: int = 2,
        aux_loss_coeff: float = 0.0,
        z_loss_coeff: float = 0.0,
        bias_update_rate: float | None = None,
        shared_ffn_hidden_size: int | None = None,
        activation: str = "swiglu",
        bias: bool = False,
        sequence_parallel: bool = False,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        config = self._config
        if config.expert_index is not None or config.coordinates.has_own_group:
            raise ArgumentError(
                "MoE places its experts by the context's layout. Leave out expert_index and "
                "tp_group, and call initialize_model_parallel() first."
            )
        config.log_if_one_process()
        self._balancing_stats: BalancingStats | None = None  # a `Balancer` sets it for a step
        self._routing_hook: RoutingHook | None = None  # `verify` sets it for a step
        self.hidden_size = whole_number("hidden_size", hidden_size)
        self.ffn_hidden_size = whole_number("ffn_hidden_size", ffn_hidden_size)
        self.num_experts = whole_number("num_experts", num_experts)
        self.activation = one_of("activation", activation, ACTIVATIONS)
        self.sequence_parallel = sequence_parallel and config.size > 1
        self.aux_loss_coeff = non_negative("aux_loss_coeff", aux_loss_coeff)
        self.z_loss_coeff = non_negative("z_loss_coeff", z_loss_coeff)
        self.bias_update_rate = non_negative("bias_update_rate", bias_update_rate or 0)
        scoring = RouterScoring(
            top_k=top_k,
            score_function=score_function,
            normalize=normalize,
            scaling_factor=scaling_factor,
            num_groups=num_groups,
            group_top_k=num_groups if group_top_k is None else group_top_k,
            group_score_experts=group_score_experts,
        )
        self._scoring = _checked_scoring(scoring, num_experts)
        self.top_k = self._scoring.top_k

        # Each tensor-parallel rank routes other tokens.
        router = whole((num_experts, hidden_size), partial_grad=config.size > 1)
        self._declare("router_weight", router, init_method)
        zeros = torch.zeros(num_experts, dtype=torch.float32, device=config.device)
        self.register_buffer("router_bias", None if bias_update_rate is None else zeros)
        settings = LinearSettings(
            bias, sequence_parallel, init_method, output_init=output_layer_init_method
        )
        self._declare_experts(settings)
        self.shared_expert = None
        if shared_ffn_hidden_size is not None:
            self.shared_expert = SharedExpert(
                config.child("shared_expert"),
                hidden_size,
                whole_number("shared_ffn_hidden_size", shared_ffn_hidden_size),
                activation,
                settings,
            )

    @_torch_private.never_compiled  # its shapes depend on the routing
    def forward(
        self,
        x: torch.Tensor,
        *,
        padding_mask: torch.Tensor | None = None,
        cu_seqlens: torch.Tensor | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_q_padded: torch.Tensor | None = None,
        **options: object,
    ) -> torch.Tensor:
        """Apply the layer. Padding goes to no expert, counts in no loss, and gets zeros.

        Args:
            x: [sequence, batch, hidden], or packed [tokens, hidden].
            padding_mask: True for padding. It has the shape of `x` but for its features. Or it is
                attention's mask of the keys, [batch, 1, 1, whole sequence].
            cu_seqlens, cu_seqlens_q, cu_seqlens_q_padded: As for `DotProductAttention.forward`. For
                the auxiliary loss, each document is a sequence, so packed tokens need them.
            options: Transformer Engine's MLP keywords. One that turns a feature on is refused.
        """
        check_keywords(self.forward, options, known=["is_first_microbatch"])
        dtype = self._check_input(x, self.hidden_size, self.router_weight)
        if x.dim() < 2:
            raise ArgumentError(f"{self._label} got one vector. Pass [tokens, {self.hidden_size}].")
        boundaries = Boundaries(cu_seqlens, cu_seqlens_q, cu_seqlens_q_padded=cu_seqlens_q_padded)
        tokens = RouterTokens(x, self._config, self.sequence_parallel, padding_mask, boundaries)
        rows = tokens.own_rows()
        with without_autocast(rows):
            weights, dispatch = self._route(rows, tokens)

        fc2_bias = bias_term(self.fc2_bias, self._config.coordinates)
        operands = [(self.fc1_weight, self.fc1_bias), (self.fc2_weight, fc2_bias)]
        backend = self._backend_for(x)
        results = self.experts.apply_to(
            dispatch.to_experts(rows.to(dtype), backend), dispatch.groups, operands, backend
        )
        y = tokens.all_rows(dispatch.from_experts(results, weights, backend))
        y = _torch_private.reshape_result(y, tuple(x.shape))
        if self.shared_expert is None:
            return y
        if tokens.input_padding is None:
            return y + self.shared_expert(x)
        is_padding = tokens.spread(tokens.input_padding)[..., None]
        return y + self.shared_expert(x.masked_fill(is_padding, 0)).masked_fill(is_padding, 0)

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, {self.ffn_hidden_size}, {self.num_experts}, "
            f"top_k={self._scoring.top_k}, name={self.name!r}"
        )

    def _declare_experts(self, settings: LinearSettings) -> None:
        coordinates = self._config.coordinates
        count = self._config.share("num_experts", self.num_experts, "ep")
        inner = self._config.share("ffn_hidden_size", self.ffn_hidden_size, "etp")
        parts = 2 if self.activation in GATED else 1

        def stack(*shape: int, split_dim: int | None, parts: int = 1) -> ShardSpec:
            return equal_share_spec((count, *shape), coordinates, split_dim, parts, expert_dim=0)

        fc1 = stack(parts * inner, self.hidden_size, split_dim=1, parts=parts)
        fc2 = stack(self.hidden_size, inner, split_dim=2)
        self._declare("fc1_weight", fc1, for_each_expert(settings.init_method), expert_dim=0)
        self._declare("fc2_weight", fc2, for_each_expert(settings.output_init), expert_dim=0)
        fc1_bias = stack(parts * inner, split_dim=1, parts=parts) if settings.bias else None
        fc2_bias = stack(self.hidden_size, split_dim=None) if settings.bias else None
        self._declare("fc1_bias", fc1_bias, 0.0, expert_dim=0)
        self._declare("fc2_bias", fc2_bias, 0.0, expert_dim=0)
        self.experts = Experts(self._config, count, (None, self.activation))

    def _route(self, rows: torch.Tensor, tokens: RouterTokens) -> tuple[torch.Tensor, Dispatch]:
        """The chosen experts' weights, with the balancing losses attached, and the `Dispatch`."""
        router = self._with_gradient_sums({"router_weight": self.router_weight})["router_weight"]
        wide = at_least_float32(rows)
        logits = F.linear(wide, router.to(wide.dtype))
        scores = self._scoring.scores(logits)
        needs_grad = torch.is_grad_enabled() and rows.requires_grad
        routing, is_recomputed = replayable(
            self.experts,
            lambda: self._choose_experts(rows.detach(), scores.detach(), tokens, needs_grad),
        )
        weights = self._scoring.weights(scores, routing.experts)
        stats = routing.stats
        if stats is None or not (self.aux_loss_coeff or self.z_loss_coeff):
            return weights, routing.dispatch

        terms = [logits.new_zeros(len(logits))] * 2
        if routing.loads is not None:
            probabilities = self._scoring.probabilities(scores)
            terms[0] = self.aux_loss_coeff * (routing.loads * probabilities).sum(1)
        if self.z_loss_coeff:
            terms[1] = self.z_loss_coeff * logits.logsumexp(1).square()
        by_token = torch.stack(terms)
        if tokens.is_padding is not None:
            by_token = by_token.masked_fill(tokens.is_padding, 0)
        losses = by_token.sum(1) / stats.tokens
        if not is_recomputed:
            _add_(stats.losses, losses.detach())
        loss = losses.sum()
        if loss.requires_grad:
            loss.register_hook(stats.scale_gradient)
        return with_loss(weights, loss), routing.dispatch

    @_torch_private.works_in_place
    def _choose_experts(
        self, rows: torch.Tensor, scores: torch.Tensor, tokens: RouterTokens, needs_grad: bool
    ) -> _Routing:
        stats = self._stats_of_this_pass()
        if self.router_bias is not None:
            scores = scores + self.router_bias
        experts = self._scoring.choose(scores)
        if self._routing_hook is not None:
            experts = self._routing_hook(rows, scores, experts)
        routed = experts
        if tokens.is_padding is not None:
            routed = experts.masked_fill(tokens.is_padding[:, None], self.num_experts)
        counts = count_slots(routed, self.num_experts)
        loads = None
        if stats is not None:
            stats.counts += counts
        if stats is not None and self.aux_loss_coeff:
            group = joint_group(self._config.coordinates, "tp", "cp")
            loads = relative_loads(routed, self.num_experts, tokens.sequences(), group)
            loads = loads.to(scores.dtype)
        ranks = dispatch_groups(self._config.coordinates, len(self.experts))
        dispatch = Dispatch.of(routed, counts, ranks, needs_grad)
        return _Routing(experts, dispatch, stats, loads)

    def _stats_of_this_pass(self) -> BalancingStats | None:
        if not (self.training and will_have_gradients()):
            return None
        balances = self.aux_loss_coeff or self.z_loss_coeff or self._moves_bias
        if balances and self._balancing_stats is None:
            raise StateError(
                f"{self._label} balances its experts, which needs the tokens of the whole batch. "
                "Make a layers.Balancer(model), and run each step's passes inside its step(tokens)."
            )
        return self._balancing_stats

    @property
    def _moves_bias(self) -> bool:
        """Whether a `Balancer` updates `router_bias`. Freezing the router freezes its bias too."""
        return bool(self.bias_update_rate) and self.router_weight.requires_grad

    def _reset_buffers(self) -> None:
        if self.router_bias is not None:
            self.router_bias.zero_()

    @contextmanager
    def _converting(self) -> Iterator[None]:
        """Keep `router_bias` in float32 through a conversion, or small updates would be lost."""
        before = self.router_bias
        with super()._converting():
            yield
        if before is not None and self.router_bias is not None:
            device = self.router_bias.device
            is_new = before.is_meta
            self.router_bias = (
                torch.zeros_like(before, device=device) if is_new else before.to(device)
            )

    def _after_tensors_replaced(self) -> None:
        if self.router_bias is not None:  # a load with `assign=True` takes the stored dtype
            self.router_bias = self.router_bias.float()

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_balancing_stats": None, "_routing_hook": None}


def _checked_scoring(scoring: RouterScoring, num_experts: int) -> RouterScoring:
    one_of("score_function", scoring.score_function, ("softmax", "sigmoid"))
    non_negative("scaling_factor", scoring.scaling_factor)
    groups = whole_number("num_groups", scoring.num_groups)
    open_groups = whole_number("group_top_k", scoring.group_top_k)
    if num_experts % groups or open_groups > groups:
        raise ArgumentError(
            f"num_experts={num_experts} cannot be cut into num_groups={groups}, of which a token "
            f"takes group_top_k={open_groups}. Use equal groups, and no more than there are."
        )
    size = num_experts // groups
    if whole_number("top_k", scoring.top_k) > size * open_groups:
        raise ArgumentError(
            f"top_k={scoring.top_k}, but a token has only {size * open_groups} experts to choose "
            "from. Lower it."
        )
    if whole_number("group_score_experts", scoring.group_score_experts) > size and (
        open_groups < groups
    ):
        raise ArgumentError(
            f"group_score_experts={scoring.group_score_experts}, but a group has only {size} "
            "experts. Lower it."
        )
    return scoring


@_torch_private.works_in_place
def _add_(total: torch.Tensor, term: torch.Tensor) -> None:
    """Add in place, hidden from a selective checkpoint, whose recomputation skips this add."""
    total += term
