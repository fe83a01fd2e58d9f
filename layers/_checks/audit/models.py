"""The models that the audit knows, and how it finds the one that an optimiser trains."""

import hashlib
import weakref
from dataclasses import dataclass, field

import torch
from torch import nn

from parallel_state import ParallelContext, _torch_private
from parallel_state._peers import AuditChannel
from parallel_state._sharding import is_expert

from ..._index import ModelIndex
from ..._modules import declarations_of, holders_of
from .digest import Pieces
from .rescaling import Rescaling


@dataclass
class Steps:
    """The steps on one set of a model's parameters, by whichever optimisers hold that set.

    Attributes:
        scope: Equal on the ranks of a stage that mean the same set of the same model.
        pipeline_scope: The same for the other stages.
        first_call, last_call: The channel's count of calls at the first step and at the last.
    """

    scope: str
    pipeline_scope: str
    first_call: int
    last_call: int = 0
    count: int = 0
    passes: int = 0  # backward ones, which unlike steps no rank can skip alone
    count_at_pass: int = 0  # the last, as the parameter that counts them may get no more
    is_stepping: bool = False  # a subclass's `step` may call its base's, which has the hooks too


@dataclass
class AuditedModel:
    """What the audit keeps of a model.

    Attributes:
        is_registered: All ranks have wrapped it or passed it to a call, so it is not one rank's.
        pipeline: Its number among the models that all stages have registered together.
        steps: By a hash of the parameters' names.
        tensors: Each one's fingerprints when it was last audited.
    """

    context: ParallelContext
    roots: list[weakref.ref[nn.Module]] = field(default_factory=list)
    is_registered: bool = False
    pipeline: int | None = None
    steps: dict[str, Steps] = field(default_factory=dict)
    tensors: dict[str, Pieces] = field(default_factory=dict)
    rescaling: Rescaling = field(default_factory=Rescaling)

    @property
    def chunks(self) -> list[nn.Module]:
        return [chunk for root in self.roots if (chunk := root()) is not None]

    def steps_on(
        self, parameters: list[torch.Tensor], index: ModelIndex, channel: AuditChannel
    ) -> Steps:
        """Ranks tell models of one shape apart by the order of their first steps."""
        held = set(parameters)
        names = [
            (entry.name_in_stage, entry.spec.global_shape)
            for entry in index.parameters
            if entry.tensor in held and not is_expert(entry.spec)  # whose names differ along EP
        ]
        are_copies = any("_is_copy" in vars(module) for _, module in index.named_modules())
        text = repr([self.is_registered, are_copies, names])
        key = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        if key not in self.steps:
            pipeline = f"pipeline {self.pipeline}"
            channel.ordinals.update([key, pipeline])
            scope, across = (f"{name}/{channel.ordinals[name]}" for name in (key, pipeline))
            self.steps[key] = Steps(scope, across, first_call=channel.calls)
            _count_passes(self.steps[key], parameters)
        return self.steps[key]

    def point_of(self, steps: Steps) -> str:
        """Names the step that is beginning, alike on the ranks that wait for each other."""
        # Replicas that nothing has wrapped may never wait, and run far ahead.
        replica = None if self.is_registered else self.context.members("tp_cp")[0]
        return f"{steps.scope}/{replica}/{steps.passes}+{steps.count - steps.count_at_pass}"


def _count_passes(steps: Steps, parameters: list[torch.Tensor]) -> None:
    def count(_parameter: torch.Tensor) -> None:
        steps.passes += 1
        steps.count_at_pass = steps.count

    if trained := [one for one in parameters if one.requires_grad]:
        trained[0].register_post_accumulate_grad_hook(_torch_private.never_compiled(count))


_models: weakref.WeakKeyDictionary[nn.Module, AuditedModel] = weakref.WeakKeyDictionary()


def known_model(chunk: nn.Module, context: ParallelContext) -> AuditedModel | None:
    """The model of which this is a chunk."""
    model = _models.get(_torch_private.unwrapped(chunk))
    return model if model is not None and model.context is context else None


def has_stepped(chunk: nn.Module) -> bool:
    """Whether an optimiser has been seen with the known model of which this is a chunk."""
    return bool(_models[chunk].steps)


def model_of(index: ModelIndex, context: ParallelContext) -> AuditedModel:
    """The model of which these are chunks. It takes in those that it did not have."""
    known = (known_model(chunk, context) for chunk in index.chunks)
    model = next(filter(None, known), None) or AuditedModel(context)
    for root in map(_torch_private.unwrapped, index.chunks):
        _models[root] = model
        if root not in model.chunks:
            model.roots.append(weakref.ref(root))
    return model


def known_holders(parameters: list[torch.Tensor]) -> tuple[list[nn.Module], list[torch.Tensor]]:
    """The chunks of known models that hold some of `parameters`, and the parameters left over."""
    roots = [root for root, model in _models.items() if not model.context.is_destroyed]
    chunks = holders_of(parameters, roots)
    held = {parameter for chunk in chunks for parameter in chunk.parameters()}
    return chunks, [parameter for parameter in parameters if parameter not in held]


def parallel_holders(parameters: list[torch.Tensor], modules: list[nn.Module]) -> list[nn.Module]:
    """Those of `modules` that hold some of `parameters`, and a layer of ours or a declaration.

    Nothing says that any other module is meant to be the same on all ranks.
    """
    parallel = [module for module in modules if any(map(declarations_of, module.modules()))]
    return holders_of(parameters, parallel)
