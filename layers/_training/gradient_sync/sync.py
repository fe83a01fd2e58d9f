"""`GradientSync`: the gradient sums that wait until the end of a step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from parallel_state import StateError, current
from parallel_state._sharding import local, tensor_axis

from ..._checks.audit import register_model
from ..._index import Entry, Model, ModelIndex
from ..._ops import require_no_delayed_wgrads
from ..data_parallel import follow_replacements, is_summed, warn_of_repeated_tokens
from .buckets import Bucket, BucketMember, local_gradient, reduce_dtype
from .shared_settings import require_one_model, shared_settings_of
from .ties import refuse_one_tie_in_two_chunks, tied_bucket


class GradientSync:
    """Sums the gradients of tied weights over their stages, and those of experts over `edp`.

    Every rank makes one, after `data_parallel`. It leaves out the experts whose gradients
    `data_parallel` already sums. A `Pipeline` has a `GradientSync` of its own.

    Weights are tied when several stages have the same `name=` or `tie=`. Making this object sets
    all copies to the first copy that has a declared `init`, or else to the first copy.

    A module may keep settings of the whole model in a dictionary attribute, `shared_settings`, as
    `GPT` keeps `num_layers`. Making this object raises if modules of one class have different
    values there on different stages.

    Example:
        sync = layers.GradientSync(model)
        for microbatch in microbatches:
            model(microbatch).sum().backward()
        sync.finish()
        optimizer.step()

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        deferred: Also take over the sums of partial gradients, such as those of sequence
            parallelism and of `declare(partial_grad=True)`, which each backward pass otherwise
            makes. Until `finish`, each rank then holds only its own term of those gradients.
    """

    def __init__(self, model: Model, *, deferred: bool = False) -> None:
        index = ModelIndex(model)
        if current() is not None:
            index.require_layout("GradientSync")
        with index.peers("pp").agreeing("GradientSync()"):
            refuse_one_tie_in_two_chunks(index)
            settings = shared_settings_of(index)
        require_one_model(index, settings)
        register_model(index, on_all_stages=True)
        index.warn_of_unshared_ties()
        self._defers = deferred
        deferrable = list(filter(_is_deferrable, index.parameters))
        self._partial_sums = [one for entry in deferrable for one in entry.partial_sums]
        self._set_deferred()

        late = deferrable if deferred else []
        self._buckets: list[Bucket] = []
        for axis in ("tp", "etp"):
            self._add_bucket(index, axis, [e for e in late if axis in e.spec.partial_axes])
        for chunk in index.chunks:
            follow_replacements(chunk)
        experts = [entry for entry in index.parameters if "edp" in entry.spec.partial_axes]
        experts = [entry for entry in experts if not is_summed(entry.tensor)]
        warn_of_repeated_tokens(index, experts, stacklevel=2)
        self._add_bucket(index, "edp", sorted(experts, key=lambda entry: entry.name))
        self._experts = [entry.tensor for entry in experts]
        if (tied := tied_bucket(index)) is not None:
            self._buckets.append(tied)

    @torch.no_grad()
    def finish(self) -> None:
        """Sum the gradients, one all-reduce per group. Call it once, after a step's last pass."""
        if any(partial_sum.is_deferred != self._defers for partial_sum in self._partial_sums):
            raise StateError(
                "A later GradientSync with another deferred= has taken over this model, so this "
                "one would sum its gradients twice or not at all. Use the later one."
            )
        if any(map(is_summed, self._experts)):
            raise StateError(
                "data_parallel() has taken over the experts since this GradientSync or Pipeline "
                "was made, so their gradients would be summed twice. Make it afterwards."
            )
        summed = (one.tensor for bucket in self._buckets for one in bucket.members if one)
        require_no_delayed_wgrads(summed, "GradientSync.finish()")
        for bucket in self._buckets:
            bucket.sum_gradients()

    def _set_deferred(self) -> None:
        for partial_sum in self._partial_sums:
            partial_sum.is_deferred = self._defers

    def _add_bucket(self, index: ModelIndex, axis: str, entries: list[Entry]) -> None:
        if entries and index.context is not None and index.coordinates.sizes[axis] > 1:
            bucket = Bucket(
                index.context,
                group=axis,
                members=[BucketMember(entry, entry.tensor) for entry in entries],
                sizes=[local(entry.tensor).numel() for entry in entries],
                dtype=reduce_dtype(entry.tensor.dtype for entry in entries),
            )
            self._buckets.append(bucket)


class PipelineGradientSync(GradientSync):
    """A `Pipeline`'s sync. It defers sums only inside `step`, so a model may have several."""

    def _set_deferred(self) -> None:
        pass

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surround a step's passes, and sum their gradients but not those of earlier steps."""
        were_deferred = [partial_sum.is_deferred for partial_sum in self._partial_sums]
        earlier = self._set_gradients_aside()
        super()._set_deferred()
        try:
            yield
            self.finish()
        finally:
            for partial_sum, was_deferred in zip(self._partial_sums, were_deferred, strict=True):
                partial_sum.is_deferred = was_deferred
            for parameter, grad in earlier:
                local_gradient(parameter).add_(grad)  # type: ignore[union-attr]

    def _set_gradients_aside(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        summed = {member.tensor for bucket in self._buckets for member in bucket.members if member}
        earlier = []
        for parameter in summed:
            if (grad := local_gradient(parameter)) is not None:
                earlier.append((parameter, grad.clone()))
                grad.zero_()
        return earlier


def _is_deferrable(entry: Entry) -> bool:
    """Whether every TP rank holds the whole parameter, and computes a term of its gradient."""
    return bool(entry.partial_sums) and tensor_axis(entry.spec) in entry.spec.replicated_axes
