"""The memory and the time of a step in one layout, by formulas for `rehearsal.py`'s training."""

import math
from dataclasses import dataclass
from functools import cached_property

from parallel_state import Layout
from parallel_state._gpus import Gpu

from .. import _hardware
from .._hardware import KernelCost, Link, kernel_seconds
from .model_shape import ModelShape

_BF16, _FP32 = 2, 4
_CACHE_FACTOR = 1.1  # torch reserves about this much more than it allocates
_HOST_SECONDS = 3e-3  # to launch one layer's two passes, and half as much again for each axis
_TRAFFIC_FACTOR = 12  # the bytes that a layer's other kernels move, for each that it saves


@dataclass(frozen=True)
class TrainingJob:
    """What is to be trained, and where.

    Attributes:
        batch: The samples in a step, over all ranks.
    """

    model: ModelShape
    gpu: Gpu
    world: int
    gpus_per_node: int
    seq_len: int
    batch: int


@dataclass(frozen=True)
class Estimate:
    """One way to train a job. Sizes are one rank's."""

    job: TrainingJob
    layout: Layout
    micro_batch: int
    recomputes: bool

    @property
    def microbatches(self) -> int:
        return self.job.batch // (self.layout.dp * self.micro_batch)

    @cached_property
    def peak_allocated(self) -> int:
        """The bytes of the fullest stage. Those in the middle hold less than the first."""
        pp, layers = self.layout.pp, self.job.model.layers
        longest = next(s for s in range(pp) if self._layers_of(s) == math.ceil(layers / pp))
        return int(max(map(self._allocated_on, {0, longest, pp - 1})))

    @property
    def needed(self) -> int:
        """All the memory that a GPU must have."""
        layout = self.layout
        has_experts = self.job.model.experts > 0 and layout.etp * layout.ep > 1
        axes = layout.tp, layout.cp, layout.pp, layout.dp * layout.cp
        communicators = 1 + sum(size > 1 for size in axes) + 2 * has_experts
        peers = min(layout.etp * layout.ep, self.job.gpus_per_node) - 1 if has_experts else 0
        outside = communicators * _hardware.COMMUNICATOR_BYTES + peers * _hardware.PEER_BYTES
        return int(_CACHE_FACTOR * self.peak_allocated) + _hardware.CONTEXT_BYTES + outside

    @property
    def bubble(self) -> float:
        return (self.layout.pp - 1) / (self.microbatches + self.layout.pp - 1)

    @cached_property
    def step_seconds(self) -> float:
        """The time of a step, by the last stage, which has the head and so sets the pace."""
        job, layout = self.job, self.layout
        layers = math.ceil(job.model.layers / layout.pp)
        head = KernelCost(0, 6 * self._tokens * self._head_parameters)
        axes = sum(size > 1 for size in (layout.tp, layout.cp, layout.ep))
        layer = max(self._layer_seconds, _HOST_SECONDS * (1 + axes / 2))
        microbatch = layers * layer + kernel_seconds(job.gpu, head)
        dense, experts = self._parameters_on(layout.pp - 1)
        gather = self._ring_seconds(_BF16 * dense, "dp", "cp")
        gather += self._ring_seconds(_BF16 * experts, "edp")
        if layout.pp == 1:  # each microbatch gathers twice and reduces in fp32, beside its work
            return self.microbatches * max(microbatch + 4 * gather / layers, 4 * gather)
        return (self.microbatches + layout.pp - 1) * microbatch + 3 * gather

    # Memory.

    @property
    def _tokens(self) -> float:
        """The tokens of a microbatch that this rank's attention has as queries."""
        return self.micro_batch * self.job.seq_len / self.layout.cp

    @property
    def _head_parameters(self) -> float:
        return self.job.model.vocabulary * self.job.model.hidden / self.layout.tp

    @property
    def _kv_width(self) -> int:
        return max(1, self.job.model.kv_heads // self.layout.tp) * self.job.model.head_size

    def _layers_of(self, stage: int) -> int:
        start, stop = (
            self.job.model.layers * edge // self.layout.pp for edge in (stage, stage + 1)
        )
        return stop - start

    def _vocabulary_parameters_on(self, stage: int) -> float:
        """A stage's parameters in the embedding and the head."""
        ends = (stage == 0) + (stage == self.layout.pp - 1)
        return min(ends, 1 if self.job.model.is_tied else 2) * self._head_parameters

    def _parameters_on(self, stage: int) -> tuple[float, float]:
        """A stage's parameters outside and inside the experts, before FSDP2 shards them."""
        dense, experts = self._layer_parameters
        layers = self._layers_of(stage)
        return layers * dense + self._vocabulary_parameters_on(stage), layers * experts

    @cached_property
    def _layer_parameters(self) -> tuple[float, float]:
        model, layout = self.job.model, self.layout
        experts = model.experts * model.expert_parameters / (layout.etp * layout.ep)
        return model.dense_parameters / layout.tp, experts

    @cached_property
    def _saved_by_layer(self) -> float:
        """The bytes that a layer keeps of a microbatch for the backward pass."""
        model, tp = self.job.model, self.layout.tp
        heads = model.heads * model.head_size / tp + self._kv_width
        attention = model.hidden + (3 if model.normalizes_heads else 2) * heads
        norms = 3 * model.hidden / tp
        dense = model.mlp_matrices * model.dense_width / tp
        row = model.hidden + (model.hidden + 4 * model.expert_width) / tp
        experts = model.expert_share * model.top_k * row
        return _BF16 * self._tokens * (attention + norms + dense + experts)

    @cached_property
    def _scores(self) -> float:
        """The elements of a layer's scores, if transformers' attention makes them all."""
        if not self.job.model.score_bytes or self.layout.cp > 1:
            return 0.0
        return self._tokens * self.job.seq_len * self.job.model.heads / self.layout.tp

    @cached_property
    def _mask_bytes(self) -> float:
        """What a layer keeps of a window's mask, as a mean. Under CP, the attention is ours."""
        model = self.job.model
        if self.layout.cp > 1 or model.score_bytes or self.job.seq_len <= model.window:
            return 0.0
        return model.window_share * _BF16 * self._tokens * self.job.seq_len

    def _allocated_on(self, stage: int) -> float:
        """The peak of a stage's allocated bytes."""
        model, layout = self.job.model, self.layout
        dense, experts = self._parameters_on(stage)
        whole = dense + experts
        # FSDP2's units, in parameters: the embedding with the head, and one layer.
        ends, unit = self._vocabulary_parameters_on(stage), sum(self._layer_parameters)
        shards = dense / (layout.dp * layout.cp) + experts / layout.edp
        state = 3 * _FP32 * shards  # the masters, and AdamW's two moments

        kept = of_layer = self._saved_by_layer + self._mask_bytes + model.score_bytes * self._scores
        if self.recomputes:
            kept = _BF16 * self._tokens * model.hidden / layout.tp
        microbatch = self._layers_of(stage) * kept
        working = 0.6 * self._saved_by_layer + 3 * _BF16 * self._scores + self.recomputes * of_layer
        logits = self._tokens * model.vocabulary / layout.tp if stage == layout.pp - 1 else 0
        # Torch's own loss has three copies in fp32, and the one for split logits two in bf16.
        loss = logits * (3 * _FP32 if layout.tp == 1 else 2 * _BF16)
        loss += logits * _BF16 * model.caps_logits

        if layout.pp > 1:  # the gathered weights, and their gradients in fp32, stay for the step
            in_flight = layout.pp - stage
            activations, gradients = in_flight * microbatch, _FP32 * whole
            if self.microbatches == in_flight:  # the first gradients replace a microbatch
                activations, gradients = activations - microbatch, max(gradients, microbatch)
            temporary = max(loss, working, _FP32 * max(unit, ends)) + _BF16 * ends
            return state + _BF16 * whole + gradients + activations + temporary
        gradients = _FP32 * shards
        held = state + _BF16 * (ends + 2 * unit) + (gradients if self.microbatches > 1 else 0)
        in_passes = held + microbatch + max(loss, working + (_BF16 + 2 * _FP32) * unit)
        at_end = state + gradients + (2 * _BF16 + _FP32) * ends
        in_setup = _BF16 * whole + _FP32 * unit
        return max(in_passes, at_end, in_setup)

    # Time.

    @cached_property
    def _layer_seconds(self) -> float:
        """One layer's passes over one microbatch, with the communication that they wait for."""
        job, layout, model = self.job, self.layout, self.job.model
        passes = 4 if self.recomputes else 3  # in units of a forward pass
        active = (model.dense_parameters + model.top_k * model.expert_parameters) / layout.tp
        scores = self._tokens * job.seq_len / 2 * model.heads / layout.tp
        kernels = (
            KernelCost(0, 2 * passes * self._tokens * active),
            KernelCost(0, 4 * (passes + 0.5) * scores * model.head_size, is_attention=True),
            KernelCost(_TRAFFIC_FACTOR * self._saved_by_layer * passes / 3),
        )
        activation = _BF16 * self._tokens * model.hidden
        keys_and_values = 2 * _BF16 * self._tokens * layout.cp * self._kv_width
        rows = model.expert_share * model.top_k * activation
        return (
            sum(kernel_seconds(job.gpu, cost) for cost in kernels)
            + 4 * (passes - 1) * self._ring_seconds(activation, "tp")
            + (passes + 1) * self._ring_seconds(keys_and_values, "cp")
            + 2 * (passes - 1) * self._all_to_all_seconds(rows)
        )

    def _ring_seconds(self, size: float, *axes: str) -> float:
        """The time to gather `size` bytes over those axes."""
        ranks = self.layout.ranks(0, *axes)
        if len(ranks) == 1 or not size:
            return 0.0
        link = Link.between(self.job.gpu, ranks, self.job.gpus_per_node)
        return link.seconds(size * (len(ranks) - 1) / len(ranks))

    def _all_to_all_seconds(self, size: float) -> float:
        """The time to spread `size` bytes over the experts' ranks. Each has one network card."""
        ranks = self.layout.ranks(0, "etp", "ep")
        remote = [rank for rank in ranks if rank >= self.job.gpus_per_node]
        if not remote or not size:
            return self._ring_seconds(size, "etp", "ep")
        link = Link.between(self.job.gpu, (0, remote[0]), self.job.gpus_per_node)
        return link.seconds(size * len(remote) / len(ranks))
