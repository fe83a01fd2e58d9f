"""Sharding a model with FSDP2, set up to sum its gradients, with or without mixed precision.

A module with a stack of experts is a unit of its own, on the mesh of the experts' replicas. FSDP2
replaces the parameters, so a hook checks that each optimiser which steps has the shards.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from parallel_state import ArgumentError, ParallelContext, StateError, _torch_private
from parallel_state._allow import is_allowed
from parallel_state._peers import collective_device, wait_for
from parallel_state._sharding import is_dtensor, is_expert
from parallel_state._validation import major_and_minor
from parallel_state._waits import waiting

from ..._convert import is_default_unit
from ..._index import ModelIndex, parameters_of
from ..._modules import TransformerLayer, declarations_of, own_shard_specs, shard_specs_of
from .experts import in_stacks

_Unit = nn.Module | type[nn.Module]
Units = _Unit | Iterable[_Unit]

_NOT_A_SHARD = "_not_a_shard"  # an attribute of a parameter that FSDP2 does not train: why not
_GATHERED = "of the gathered copies that a forward pass left in the model"

_units: weakref.WeakSet[Any] = weakref.WeakSet()


def shard(
    index: ModelIndex, units: Units | None, param_dtype: torch.dtype | None, reshards: bool
) -> nn.Module:
    """Shard the index's one chunk, in place, and return the module to call."""
    (module,) = index.chunks
    if not index.parameters:
        return module
    experts = {entry.tensor for entry in index.parameters if is_expert(entry.spec)}
    stacks = in_stacks(index)
    if len(stacks) < len(experts) and param_dtype is not None:
        raise ArgumentError(
            f"param_dtype={param_dtype} does not reach layers with an expert_index, which FSDP2 "
            "does not hold. Pass fsdp=True instead, and run the model under torch.autocast."
        )
    # A unit has one mesh, so a module with experts cannot also be one for its dense parameters.
    holders = list(dict.fromkeys(entry.module for entry in stacks))
    root = _torch_private.PassThroughWrapper(module) if module in holders else module
    chosen = [unit for unit in _choose_units(root, units) if unit not in holders]
    _refuse_containers([*chosen, *holders])
    _refuse_parameters_of_two_units(root, set(chosen), experts)
    _keep_megatron_specs(index)
    device = index.parameters[0].tensor.device

    dense_mesh = _mesh(index.context, "dp_cp", device)
    for number, unit in enumerate(chosen):
        _shard_unit(unit, number, dense_mesh, experts, param_dtype, reshards)
    # Experts come last, although they lie inside: FSDP2 would not look into a unit for its router.
    expert_mesh = _mesh(index.context, "edp", device) if holders else dense_mesh
    for number, holder in enumerate(holders, len(chosen)):
        own = {entry.tensor for entry in stacks if entry.module is holder}
        others = set[torch.Tensor](holder.parameters()) - own
        _shard_unit(holder, number, expert_mesh, others, param_dtype, reshards)
        experts -= own  # the other units' hooks keep that set, and would keep the unsharded tensors
    return root


def _shard_unit(
    unit: nn.Module,
    number: int,
    mesh: DeviceMesh,
    ignored: set[torch.Tensor],
    param_dtype: torch.dtype | None,
    reshards: bool,
) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy  # slow to import
    from torch.distributed.tensor import Shard

    own = _own_parameters(unit, ignored)
    policy = MixedPrecisionPolicy()
    if param_dtype is not None:
        # FSDP2's own cast of all inputs would round rotary angles and loss weights.
        policy = MixedPrecisionPolicy(param_dtype, _widen(own), cast_forward_inputs=False)
    ranks = mesh.size(mesh.ndim - 1)
    keys = {key for key, declared in declarations_of(unit).items() if declared.expert_dim == 0}
    stacks = {parameter for key, parameter in unit.named_parameters(recurse=False) if key in keys}

    def placement(parameter: nn.Parameter) -> Shard | None:
        """Shard a stack's second dimension, if its experts would be padded to fill the ranks."""
        if parameter not in stacks or parameter.dim() < 2 or len(parameter) % ranks == 0:
            return None
        return Shard(1) if parameter.shape[1] % ranks == 0 else None

    sharded = _torch_private.fully_shard(
        unit,
        number,
        own,
        mesh,
        reshard_after_forward=None if reshards else False,  # None leaves the root gathered
        shard_placement_fn=placement if stacks else None,
        mp_policy=policy,
        ignored_params=ignored,
    )
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    unit.register_forward_pre_hook(_AfterGatherHook(param_dtype, ignored))
    for parameter in own:
        vars(parameter)[_NOT_A_SHARD] = "before data_parallel() replaced the parameters by shards"
    _units.add(unit)
    _torch_private.hook_optimizers(_before_step)


def _own_parameters(unit: nn.Module, ignored: set[torch.Tensor]) -> list[nn.Parameter]:
    """The parameters in `unit` that are neither ignored nor the shards of an inner unit."""
    return [p for p in unit.parameters() if not is_dtensor(p) and p not in ignored]


def param_dtype_of(index: ModelIndex) -> torch.dtype | None:
    """The `param_dtype` that `data_parallel` was given, if any."""
    for _, module in index.modules_of(0):
        for hook in _torch_private.forward_pre_hooks(module):
            if isinstance(hook, _AfterGatherHook):
                return hook.param_dtype
    return None


class _AfterGatherHook:
    """A unit's forward pre-hook, after FSDP2's. It marks the copies, and casts the first input."""

    def __init__(self, param_dtype: torch.dtype | None, ignored: set[torch.Tensor]) -> None:
        self.param_dtype = param_dtype
        self._ignored = ignored
        self._has_run = False

    def __call__(self, unit: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
        if not torch.compiler.is_compiling() and not self._has_run:
            self._has_run = True  # FSDP2 gathers into the same objects every time
            for copy in _own_parameters(unit, self._ignored):
                vars(copy)[_NOT_A_SHARD] = _GATHERED
        first = args[0] if args else None
        if self.param_dtype is None or not isinstance(first, torch.Tensor):
            return args
        if first.is_floating_point():
            first = first.to(self.param_dtype)
        return first, *args[1:]


def require_equal_passes(parameters: Iterable[torch.Tensor]) -> None:
    """On CPUs, raise if other replicas of these shards are still in a pass. Each one calls this."""
    if _units and (shards := {one for one in parameters if is_dtensor(one) and one.is_cpu}):
        groups = _torch_private.groups_with_headers(_units)
        by_mesh = {group.mesh_dim_names: group for group in groups if group.holds_any(shards)}
        for names in sorted(by_mesh):  # every replica checks its meshes in one order
            with waiting("FSDP2"):
                by_mesh[names].check_order(wait=wait_for)


def _before_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    """Refuse an optimiser that lacks the shards, free gathered copies, and count the step."""
    if torch.compiler.is_compiling() or _torch_private.backward_pass_id() is not None or not _units:
        return
    parameters = parameters_of(optimizer)
    for parameter in parameters:
        if _NOT_A_SHARD in vars(parameter) and parameter.requires_grad and parameter.grad is None:
            raise StateError(
                f"This {type(optimizer).__name__} was made {vars(parameter)[_NOT_A_SHARD]}, so it "
                f"would never train the one of shape {tuple(parameter.shape)}. Make the optimiser "
                "just after data_parallel()."
            )
    if any(map(is_dtensor, parameters)):
        # A unit that the user has gathered, or told to keep its copies, would go on with those.
        for unit in _units:
            unit.reshard()
        shards = set(parameters)
        for group in _torch_private.groups_with_headers(_units):
            if group.holds_any(shards):
                group.count_step(is_compared=not is_allowed("settings"))


def _choose_units(module: nn.Module, units: Units | None) -> list[nn.Module]:
    """The modules that become units: inner ones first, as FSDP2 needs them, and `module` last."""
    wanted: list[object] = [units]
    if units is None:
        wanted = [TransformerLayer, *filter(is_default_unit, module.modules())]
    elif isinstance(units, nn.ModuleDict):
        wanted = list(units.values())
    elif isinstance(units, Iterable) and not isinstance(units, str):
        wanted = list(units)
    modules = list(module.modules())
    for one in wanted:
        is_class = isinstance(one, type) and issubclass(one, nn.Module)
        if not is_class and not any(one is found for found in modules):
            shown = f"a {type(one).__name__}" if isinstance(one, nn.Module) else repr(one)
            raise ArgumentError(
                f"units has {shown}, which is neither a module of this model nor a class of "
                "modules. Pass the model's blocks, or their class."
            )
    classes = tuple(one for one in wanted if isinstance(one, type))
    inner = [one for one in modules[1:] if isinstance(one, classes) or one in wanted]
    return [*reversed(inner), module]


def _refuse_containers(units: list[nn.Module]) -> None:
    """Refuse containers as units. FSDP2 would too, but only after sharding the units inside."""
    for unit in units:
        if not isinstance(unit, nn.ModuleList | nn.ModuleDict):
            continue
        name = type(unit).__name__
        if type(unit).forward is nn.Module.forward:
            raise ArgumentError(
                f"A {name} has no forward, so FSDP2 would never gather it. Pass the modules in it, "
                "or a module that calls them."
            )
        if major_and_minor(torch.__version__) < (2, 12):
            raise ArgumentError(
                f"{name} is a ModuleList or ModuleDict, which FSDP2 cannot take as a unit in torch "
                f"{torch.__version__}. Derive it from nn.Module or nn.Sequential, or upgrade torch."
            )


def _refuse_parameters_of_two_units(
    module: nn.Module, units: set[nn.Module], ignored: set[torch.Tensor]
) -> None:
    first_uses: dict[torch.Tensor, tuple[str, nn.Module]] = {}
    unit_at = {"": module}  # the innermost unit around the module at each path
    for path, part in module.named_modules(remove_duplicate=False):
        parent, _, _ = path.rpartition(".")
        unit = unit_at[path] = part if part in units else unit_at[parent]
        for name, parameter in part.named_parameters(prefix=path, recurse=False):
            first_name, first_unit = first_uses.setdefault(parameter, (name, unit))
            if unit is not first_unit and parameter not in ignored:
                raise ArgumentError(
                    f"{first_name} and {name} are one tensor, but lie in two of FSDP2's units, "
                    "which would each train a copy. Choose units= so that one holds both."
                )


def _keep_megatron_specs(index: ModelIndex) -> None:
    """Move the specs from Megatron's attributes of parameters, which FSDP2 replaces, to modules."""
    for entry in index.entries:
        if entry.spec.split_axes and entry.key not in shard_specs_of(entry.module):
            own_shard_specs(entry.module)[entry.key] = entry.spec


def _widen(parameters: list[nn.Parameter]) -> torch.dtype:
    """Cast the parameters to fp32, or fp64 if any is, as master weights. Returns that dtype."""
    floats = [parameter for parameter in parameters if parameter.is_floating_point()]
    dtype = torch.float64 if any(p.dtype == torch.float64 for p in floats) else torch.float32
    for parameter in floats:
        parameter.data = parameter.data.to(dtype)
    return dtype


def _mesh(context: ParallelContext | None, name: str, device: torch.device) -> DeviceMesh:
    """The mesh over the replicas in the group of that `name`."""
    device_type = None if device.type == "meta" else device.type
    if context is None or context.size(name) == 1:
        return _torch_private.one_rank_mesh(device_type or _default_device_type(context))
    if context.size(f"intra_{name}") == context.size(name):
        return context.device_mesh(name, device_type=device_type)
    # HSDP: each of Megatron's optimiser instances is a run of replicas that shards one copy.
    names = f"inter_{name}", f"intra_{name}"
    across, within = map(context.group, names)
    return DeviceMesh.from_group(
        [across, within],
        device_type or collective_device(within).type,
        torch.tensor(context.members(name), device="cpu").view(across.size(), within.size()),
        mesh_dim_names=names,
    )


def _default_device_type(context: ParallelContext | None) -> str:
    """The type of device that a model which is still on the meta device will be moved to."""
    if context is not None and dist.is_initialized():
        return "cuda" if "nccl" in dist.get_backend_config() else "cpu"
    return "cuda" if torch.cuda.is_available() else "cpu"
