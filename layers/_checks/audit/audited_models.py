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
from ..._modules import declarations_of, holders_of, live_modules
from .digest import Fingerprints, Scopes
from .rescaling import RescalingTracker


@dataclass
class StepCounter:
    """Counts the steps on one set of a model's parameters, by whichever optimisers hold that set.

    Attributes:
        scopes: Equal on the ranks that mean the same set of the same model.
        first_call, last_call: The channel's count of calls at the first step and at the last.
        passes: The backward passes so far, which unlike steps no rank can skip alone.
        count_at_pass: `count` at the last pass. The parameter that counts passes may be frozen.
    """

    scopes: Scopes
    first_call: int
    last_call: int = 0
    count: int = 0
    passes: int = 0
    count_at_pass: int = 0
    is_stepping: bool = False  # a subclass's `step` may call its base's, which has the hooks too

    @_torch_private.never_compiled
    def count_pass(self, _parameter: torch.Tensor) -> None:
        self.passes += 1
        self.count_at_pass = self.count


@dataclass
class AuditedModel:
    """What the audit keeps of a model between steps.

    Attributes:
        is_registered: All ranks have wrapped it or passed it to a call, so it is not one rank's.
        pipeline: Its number among the models that all stages have registered together.
        steps: A counter for each set of parameters that is stepped, by a hash of their names.
        tensors: Each tensor's fingerprints when it was last audited.
    """

    context: ParallelContext
    roots: list[weakref.ref[nn.Module]] = field(default_factory=list)
    is_registered: bool = False
    pipeline: int | None = None
    steps: dict[str, StepCounter] = field(default_factory=dict)
    tensors: dict[str, Fingerprints] = field(default_factory=dict)
    rescaling: RescalingTracker = field(default_factory=RescalingTracker)

    @property
    def chunks(self) -> list[nn.Module]:
        return [chunk for root in self.roots if (chunk := root()) is not None]

    def steps_on(
        self, parameters: list[torch.Tensor], index: ModelIndex, channel: AuditChannel
    ) -> StepCounter:
        """The counter for `parameters`. Like models are told apart by the order of first steps."""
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
            scopes = Scopes(*(f"{name}/{channel.ordinals[name]}" for name in (key, pipeline)))
            self.steps[key] = StepCounter(scopes, first_call=channel.calls)
            if trained := [one for one in parameters if one.requires_grad]:
                trained[0].register_post_accumulate_grad_hook(self.steps[key].count_pass)
        return self.steps[key]

    def point_of(self, steps: StepCounter) -> str:
        """A name for the step that is beginning, alike on the ranks that wait for each other."""
        # Replicas that nothing has wrapped may never wait, and run far ahead.
        replica = None if self.is_registered else self.context.members("tp_cp")[0]
        steps_since_pass = steps.count - steps.count_at_pass
        return f"{steps.scopes.in_stage}/{replica}/{steps.passes}+{steps_since_pass}"


_models: weakref.WeakKeyDictionary[nn.Module, AuditedModel] = weakref.WeakKeyDictionary()


def known_model(chunk: nn.Module, context: ParallelContext) -> AuditedModel | None:
    """The audited model that has this chunk, if there is one."""
    model = _models.get(_torch_private.unwrapped(chunk))
    return model if model is not None and model.context is context else None


def model_of(index: ModelIndex, context: ParallelContext) -> AuditedModel:
    """The audited model that has any of the index's chunks, or a new one. It gets them all."""
    known = (known_model(chunk, context) for chunk in index.chunks)
    model = next(filter(None, known), None) or AuditedModel(context)
    for root in map(_torch_private.unwrapped, index.chunks):
        _models[root] = model
        if root not in model.chunks:
            model.roots.append(weakref.ref(root))
    return model


def find_chunks(parameters: list[torch.Tensor]) -> tuple[list[nn.Module], list[nn.Module]]:
    """The chunks that hold some of `parameters`, and all live modules if those had to be searched.

    A new chunk counts only if it has a layer of ours or a declaration. Nothing says that any other
    module is meant to be the same on all ranks.
    """
    roots = [root for root, model in _models.items() if not model.context.is_destroyed]
    chunks = holders_of(parameters, roots)
    held = {parameter for chunk in chunks for parameter in chunk.parameters()}
    others = [parameter for parameter in parameters if parameter not in held]
    # The search is slow, and a program may make a new optimiser for every step.
    have_stepped = all(_models[chunk].steps for chunk in chunks)
    if have_stepped and not any(isinstance(one, nn.Parameter) for one in others):
        return chunks, []
    modules = live_modules()
    parallel = [module for module in modules if any(map(declarations_of, module.modules()))]
    return chunks + holders_of(others, parallel), modules
