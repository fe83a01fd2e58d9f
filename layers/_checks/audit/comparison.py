"""Comparing two ranks' digests: what differs, along which axis, and the likely cause.

A right program must never raise. So where a difference may be meant, a check waits for more
evidence, or leaves the question to `verify`.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from parallel_state import ParallelContext
from parallel_state._peers import Finding
from parallel_state._sharding import is_dtensor, is_expert
from parallel_state._validation import name_ranks

from ..._index import Entry, ModelIndex
from ..._modules import Layer, MoE, has_random_values, mask_sources
from ..._ops import Fingerprint, InputSample, tolerance_for
from .digest import SEED, Digest, Fingerprints, label_of

NUMBER_OF_LAYER = "the number of "  # a prefix of settings

_DENSE_AXES = ("pp", "dp", "cp", "tp")
_EXPERT_AXES = ("pp", "edp", "ep", "etp")
_NOISE = 1e-3  # a tensor that is this much smaller than the largest may be all rounding error
_LAST_BITS = 1e-5  # the share by which an adaptive learning rate may differ
_LIKE_BATCHES = 4.0  # the norms of two real batches are within this factor; a placeholder's is not

_SAME_BATCH = (
    "All ranks of a replica need the same batch. Choose it by get_data_parallel_rank() and "
    "get_data_parallel_world_size(), and pass those to a DistributedSampler as rank= and "
    "num_replicas=."
)
_EVERY_STEP = "Take or skip each step on all ranks."
_GRADIENT_CAUSES = {
    "dp": "Call the model through what data_parallel() returns, outside no_sync().",
    "edp": "Call the model through what data_parallel() returns, or GradientSync.finish().",
    "pp": "Call GradientSync.finish() after the last backward pass, or use Pipeline.",
    "tp": (
        "If each rank computes a term of it, as under sequence parallelism, declare() it with "
        "partial_grad=True. Otherwise give these ranks the same data and the same dropout, and "
        "clip with layers.clip_grad_norm_()."
    ),
}
_WEIGHT_CAUSES = {
    "dp": "Start them equal, sum their gradients, and take or skip each step on all ranks.",
    "pp": "Make a GradientSync or a Pipeline, and step every stage with equal settings.",
    "tp": (
        "If it is a shard, declare() it: Megatron's marks do not outlive to_empty() or deepcopy(). "
        "If it is a replica, build it from one seed, and step with equal settings."
    ),
}


@dataclass
class DigestComparison:
    """Compares this rank's digest with one peer's.

    Attributes:
        entries: The model's tensors that `mine` describes.
        extra_parameters: The parameters in `mine` that are the optimiser's but not the model's.
        samples: The inputs that `mine` describes, by group and key.
        are_gradients_final: False if something may still sum them, such as the optimiser. They
            are then a finding only if the weights differ too.
    """

    context: ParallelContext
    index: ModelIndex
    entries: list[Entry]
    extra_parameters: list[Entry]
    samples: dict[str, dict[str, InputSample]]
    are_gradients_final: bool
    mine: Digest
    theirs: Digest

    def findings(self) -> list[Finding]:
        if self.mine.calls != self.theirs.calls and "pp" in self._axes_apart:
            return list(self._check_skipped_steps())  # a stage that is unfrozen late counts fewer
        weights, gradients = list(self._check_weights()), list(self._check_gradients())
        if weights and self.mine.step == 1:  # no gradient can have caused that yet
            gradients = []
        return [
            *self._check_settings(do_tensors_differ=bool(weights or gradients)),
            *self._check_skipped_steps(),
            *self._check_inputs(),
            *self._check_pipeline_inputs(),
            *self._check_equal_shards(),
            *self._check_rescaling(do_gradients_differ=bool(gradients)),
            *gradients,
            *self._check_extra_parameters(),
            *weights,
            *self._check_buffers(),
        ]

    def _check_settings(self, *, do_tensors_differ: bool) -> Iterator[Finding]:
        for name, value in self.mine.settings.items():
            other = self.theirs.settings.get(name, value)
            if _are_equal_settings(value, other):
                continue
            keys_random_draws = name == SEED or name.startswith(NUMBER_OF_LAYER)
            if keys_random_draws and not (do_tensors_differ or self._do_random_draws_matter()):
                continue
            found = self._on_ranks(value, other)
            if name == SEED:
                message = (
                    f"The seed is {found}. Give manual_seed() the same on all ranks: each one's "
                    "initial values and dropout are its part of one process's."
                )
            elif name.startswith(NUMBER_OF_LAYER):
                message = (
                    f"{name.partition(':')[2] or 'The model'} has no name=, so it is numbered as "
                    f"it is built: {found}. Its initial values and its dropout follow that number. "
                    "Name it, or build the same layers on all ranks."
                )
            else:
                message = (
                    f"{name} is {found}. Give all ranks the same, and step a scheduler on all, "
                    "with the same arguments."
                )
            yield Finding("settings", message)

    def _do_random_draws_matter(self) -> bool:
        """Whether the seed and the layers' numbers decide what no comparison of copies shows."""
        modules = (module for _, module in self.index.named_modules())
        has_dropout = any(source.p for module in modules for source in mask_sources(module))
        return has_dropout or (self.index.is_split and self.mine.step == 1)

    def _check_skipped_steps(self) -> Iterator[Finding]:
        """Find a skipped step that no copies would show, under FSDP2 or between stages."""
        if self.mine.calls == self.theirs.calls or self.mine.first_call != self.theirs.first_call:
            return
        if "pp" in self._axes_apart:  # a stage may skip steps, unless it shares a tied weight
            matters = bool(self.mine.gradients.keys() & self.theirs.gradients.keys())
        else:
            matters = any(is_dtensor(entry.tensor) for entry in self.entries)
        if matters:
            yield Finding("settings", f"One of {self._ranks} has skipped a step. {_EVERY_STEP}")

    def _check_inputs(self) -> Iterator[Finding]:
        for axis in ("tp", "cp"):
            if self._apart(_DENSE_AXES) != [axis]:
                continue
            for key, sample in self.samples.get(axis, {}).items():
                pair = self._input_pair(axis, key)
                if pair and pair[0].is_far_from(pair[1], sample.tolerance):
                    message = f"{sample.name} differs along {axis}, on {self._ranks}. {_SAME_BATCH}"
                    if key.startswith("activations"):
                        message += " Random operations need the same seed on those ranks too."
                    yield Finding("inputs", message)

    def _check_pipeline_inputs(self) -> Iterator[Finding]:
        """Compare the stages' batches if both look real, since a stage may pass placeholders."""
        if "pp" not in self._axes_apart:
            return
        for key, sample in self.samples.get("pp", {}).items():
            kind, _, number = key.partition(" ")
            inputs = self._input_pair("pp", key)
            targets = self._input_pair("pp", f"targets {number}")
            if kind != "inputs" or not inputs or not targets:
                continue
            if all(_are_unlike_batches(*pair, sample.tolerance) for pair in (inputs, targets)):
                yield Finding(
                    "inputs",
                    f"The inputs and targets of Pipeline.step() differ along pp, on {self._ranks}. "
                    f"{_SAME_BATCH} For what a stage does not read, pass meta tensors.",
                )

    def _check_equal_shards(self) -> Iterator[Finding]:
        for entry, own, theirs in self._shared_entries(self.mine.tensors, self.theirs.tensors):
            # Training may give equal shards to a weight that started as a constant.
            are_other_shards = label_of(entry) in self.mine.new and not own.keys() & theirs.keys()
            if not (are_other_shards and has_random_values(entry.module, entry.key)):
                continue
            ours = list(own.values())
            # A constant's shards are equal.
            is_varied = ours and all(one.spread > 0 for one in ours)
            if is_varied and ours == list(theirs.values()):
                yield Finding(
                    "equal_shards",
                    f"Different shards of {_name(entry)} have the same values, on {self._ranks}. "
                    "Something has taken a shard for the whole tensor: torch.nn.init, a load of "
                    "one rank's weights, or a broadcast, as by torch's DDP. Use init_method=, "
                    "load_checkpoint(), load_full_state_dict() or data_parallel().",
                )

    def _check_rescaling(self, *, do_gradients_differ: bool) -> Iterator[Finding]:
        own, theirs = self.mine.factor, self.theirs.factor
        if own is None or theirs is None:
            return
        parameters = [entry.tensor for entry in self.entries if entry.is_parameter]
        axis = self._first_apart(_DENSE_AXES)
        # Replicas that sum their own gradients multiply each rank's by another factor.
        if axis in ("dp", "cp") and not (do_gradients_differ or any(map(is_dtensor, parameters))):
            return
        tolerance = max(tolerance_for(tensor, is_weight=True) for tensor in parameters)
        if not math.isclose(own, theirs, rel_tol=2 * tolerance):
            yield Finding(
                "rescaling",
                f"Since the backward pass, the gradients were multiplied by "
                f"{self._on_ranks(f'{own:.4g}', f'{theirs:.4g}')}, along {axis}. Torch's "
                "clip_grad_norm_() and GradScaler see only one rank's gradients. Use "
                "layers.clip_grad_norm_() and layers.GradScaler, and divide by the same count on "
                "all ranks.",
            )

    def _check_gradients(self) -> Iterator[Finding]:
        noise = self._noise_among(self.mine.gradients)
        for entry, own, theirs in self._shared_entries(self.mine.gradients, self.theirs.gradients):
            if not (self.are_gradients_final or self._do_weights_differ(label_of(entry))):
                continue
            if _differ(own, theirs, tolerance_for(entry.tensor, is_weight=False), noise):
                yield self._finding("gradients", f"The gradient of {_name(entry)} differs", entry)
        if "pp" in self._axes_apart:
            return
        for entry, _, _ in self._shared_entries(self.mine.tensors, self.theirs.tensors):
            label = label_of(entry)
            is_in_one = (label in self.mine.gradients) != (label in self.theirs.gradients)
            if is_in_one and is_dtensor(entry.tensor):
                yield Finding(
                    "gradients",
                    f"{_name(entry)} has a gradient on only one of {self._ranks}, so FSDP2 has "
                    "added up those of different parameters. Shard it with data_parallel(), or use "
                    "the same parameters on all replicas.",
                )

    def _check_extra_parameters(self) -> Iterator[Finding]:
        """Compare the gradients of parameters outside the model, unless each rank has its own."""
        axis = self._first_apart(_DENSE_AXES)
        if axis not in ("dp", "cp") or not self.are_gradients_final:
            return
        if any(self._do_weights_differ(label_of(entry)) for entry in self.extra_parameters):
            return
        for entry in self.extra_parameters:
            label = label_of(entry)
            tolerance = tolerance_for(entry.tensor, is_weight=False)
            own, theirs = (one.gradients.get(label, {}) for one in (self.mine, self.theirs))
            if _differ(own, theirs, tolerance):
                yield Finding(
                    "gradients",
                    f"The gradient of {entry.name}, of shape {tuple(entry.tensor.shape)}, differs "
                    f"along {axis}, on {self._ranks}. It is not in the model, so nothing sums it. "
                    "Put it in the module that you pass to data_parallel().",
                )

    def _check_weights(self) -> Iterator[Finding]:
        noise = self._noise_among(self.mine.tensors)
        for entry, own, theirs in self._shared_entries(self.mine.tensors, self.theirs.tensors):
            tolerance = tolerance_for(entry.tensor, is_weight=True)
            if entry.is_parameter and _differ(own, theirs, tolerance, noise, may_overflow=False):
                yield self._finding("weights", f"Copies of {_name(entry)} differ", entry)

    def _check_buffers(self) -> Iterator[Finding]:
        changed = {*self.mine.changed, *self.theirs.changed}
        for entry, own, theirs in self._shared_entries(self.mine.tensors, self.theirs.tensors):
            tolerance = tolerance_for(entry.tensor, is_weight=False)
            if entry.is_parameter or not _differ(own, theirs, tolerance):
                continue
            axis = self._first_apart(_axes_of(entry))
            # A user's constant may be this rank's part of a table, such as its heads' slopes.
            is_constant = not (isinstance(entry.module, Layer) or label_of(entry) in changed)
            if axis in ("dp", "edp") or not is_constant:
                yield Finding(
                    "buffers",
                    f"Copies of the buffer {_name(entry)} differ along {axis}, on {self._ranks}. "
                    f"{_cause_for_buffer_of(entry.module)}",
                )

    def _shared_entries(
        self, own: dict[str, Fingerprints], theirs: dict[str, Fingerprints]
    ) -> Iterator[tuple[Entry, Fingerprints, Fingerprints]]:
        """The entries that both digests have, if the ranks are neighbours on the entry's axes."""
        for entry in self.entries:
            is_neighbour = len(self._apart(_axes_of(entry))) == 1 or is_dtensor(entry.tensor)
            if is_neighbour and (label := label_of(entry)) in own and label in theirs:
                yield entry, own[label], theirs[label]

    def _do_weights_differ(self, label: str) -> bool:
        """Whether the two ranks' copies of that tensor differ, by however little."""
        return _differ(self.mine.tensors.get(label, {}), self.theirs.tensors.get(label, {}), 0.0)

    def _noise_among(self, tensors: dict[str, Fingerprints]) -> float:
        labels = (label_of(entry) for entry in self.entries if entry.is_parameter)
        norms = (piece.norm for label in labels for piece in tensors.get(label, {}).values())
        return _NOISE * max(filter(math.isfinite, norms), default=0.0)

    def _input_pair(self, group: str, key: str) -> tuple[Fingerprint, Fingerprint] | None:
        own, theirs = (one.inputs.get(group, {}).get(key) for one in (self.mine, self.theirs))
        return (own, theirs) if own and theirs else None

    def _finding(self, check: str, what: str, entry: Entry) -> Finding:
        causes = _GRADIENT_CAUSES if check == "gradients" else _WEIGHT_CAUSES
        axis = self._first_apart(_axes_of(entry))
        cause = causes.get({"etp": "tp"}.get(axis, axis), causes["dp"])
        if self.mine.calls != self.theirs.calls:
            cause = f"One of them has skipped a step. {_EVERY_STEP}"
        elif check == "gradients" and self.mine.step > 1:
            cause += f" {_EVERY_STEP}"
        return Finding(check, f"{what} along {axis}, on {self._ranks}. {cause}")

    def _first_apart(self, axes: tuple[str, ...]) -> str:
        return next(iter(self._apart(axes)), "dp")

    def _apart(self, axes: tuple[str, ...]) -> list[str]:
        """Those of `axes` on which the two ranks are apart."""
        return [axis for axis in axes if axis in self._axes_apart]

    @functools.cached_property
    def _axes_apart(self) -> set[str]:
        index = self.context.layout.index
        axes = {*_DENSE_AXES, *_EXPERT_AXES}
        return {one for one in axes if index(self.mine.rank, one) != index(self.theirs.rank, one)}

    @property
    def _ranks(self) -> str:
        members = self.context.members()
        return name_ranks([members[self.mine.rank], members[self.theirs.rank]])

    def _on_ranks(self, own: object, theirs: object) -> str:
        first, second = (own, theirs) if self.mine.rank < self.theirs.rank else (theirs, own)
        return f"{first} and {second} on {self._ranks}"


def _axes_of(entry: Entry) -> tuple[str, ...]:
    return _EXPERT_AXES if is_expert(entry.spec) else _DENSE_AXES


def _name(entry: Entry) -> str:
    """What a message calls `entry`: with its layer's name, even if that is the whole model."""
    is_root = isinstance(entry.module, Layer) and entry.is_named and entry.name == entry.key
    return f"{entry.module.name}.{entry.key}" if is_root else entry.name


def _are_equal_settings(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_LAST_BITS)
    return one == other


def _differ(
    own: Fingerprints,
    theirs: Fingerprints,
    tolerance: float,
    noise: float = 0.0,
    *,
    may_overflow: bool = True,
) -> bool:
    return any(
        own[box].is_far_from(theirs[box], tolerance, noise, may_overflow=may_overflow)
        for box in own.keys() & theirs.keys()
    )


def _are_unlike_batches(one: Fingerprint, other: Fingerprint, tolerance: float) -> bool:
    smaller, larger = sorted([one.norm, other.norm])
    are_real = one.spread > 0 and other.spread > 0 and larger < _LIKE_BATCHES * smaller
    return are_real and one.is_far_from(other, tolerance)


def _cause_for_buffer_of(module: nn.Module) -> str:
    if isinstance(module, MoE):
        return "Call Balancer.update() on every rank."
    if hasattr(module, "track_running_stats"):
        return (
            "It has seen only this rank's part of each batch. Use SyncBatchNorm over the 'dp_cp' "
            "group, or a norm of each sample, such as GroupNorm."
        )
    return (
        "Start them equal, and update them from all ranks' data. If each rank is to have its own, "
        "register it with persistent=False."
    )
