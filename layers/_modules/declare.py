"""`declare`: how users' own modules describe their parameters.

To keep declarations in force, `Layer` overrides conversion, loading and `reset_parameters`. A
module whose class is not ours is patched instead, one instance at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from parallel_state import ArgumentError, ParallelContext, ShardSpec, _torch_private
from parallel_state._groups import Coordinates
from parallel_state._sharding import (
    cut,
    equal_shares,
    is_dtensor,
    local,
    of_stacked_experts,
    tensor_axis,
    whole,
    with_item,
)
from parallel_state._validation import suggest, whole_number
from parallel_state.rng._internal import next_name

from .config import check_label
from .declaration import (
    Declaration,
    apply_declarations,
    converting,
    declarations_of,
    declared_parameters,
    initialize_all,
    own_shard_specs,
    shard_specs_of,
)
from .init import Initializer, InitMethod
from .partial_sum import PartialSum
from .patching import WeakMethod
from .state_dicts import mark_state_dict_of


def declare(
    module: nn.Module,
    name: str,
    *,
    split_dim: int | None = None,
    parts: int = 1,
    expert_dim: int | None = None,
    partial_grad: bool = False,
    global_name: str | None = None,
    init: InitMethod | None = None,
    tie: str | None = None,
    context: ParallelContext | None = None,
) -> None:
    """Declare how a parameter of any module is sharded, named, initialised and tied.

    The parameter then gets what our layers' get: initial values, gradient sums, ties across
    stages, clipping, checkpoints, `verify` and FSDP2. The declaration is kept on the module, so it
    outlives `deepcopy` and `to_empty`. The collectives of the forward pass are yours to make: see
    `layers.mappings`. The parameter also gets Megatron's tensor-parallel attributes, and
    `module.shard_specs[name]` describes the shard.

    Call it before any wrapper. A later call keeps what it does not mention. If the parameter is
    split or partial already, or belongs to one of our layers, that call may give only
    `global_name`, `init` and `tie`. Under a parametrization, such as `weight_norm`, declare the
    parameters that it creates. After a build on the meta device, call `to_empty()` and then each
    module's `reset_parameters()`. Names and ties apply within one model.

    Example:
        up = nn.Linear(64, 256 // tp, bias=False)
        declare(up, "weight", split_dim=0, global_name="mlp.up.weight", init=normal_init(0.02))

    Args:
        module: The module that holds the parameter, already in this rank's shape.
        name: The parameter's attribute, such as "weight".
        split_dim: The dimension of which each tensor-parallel rank holds an equal share.
        parts: That dimension is this many blocks, such as a gate and a value, and the parameter
            has its share of each.
        expert_dim: This dimension is split over the expert-parallel ranks. Expert TP then takes
            the place of TP, and `data_parallel` sums the gradient over `edp`. FSDP2 gathers such a
            stack only while `module` is being called.
        partial_grad: Every tensor-parallel rank holds it whole and computes a term of its
            gradient, so sum that over them.
        global_name: Its path in the whole model, which keys its stored state and, unless it has a
            `tie`, its initial values. By default it is stored under its path on this rank, and
            its values are numbered.
        init: An `init_method`: it fills the whole tensor, of which this rank keeps its shard. It
            is applied now, and again by `module.reset_parameters()`. It overwrites a `padding_idx`
            row too. Without it you set the values, also after `to_empty`.
        tie: Parameters with the same `tie` on several pipeline stages are one tensor. On one rank,
            share the `Parameter` yourself first. It starts with the values of the first end that
            has an `init`, or else of the first end. All must have one shape and sharding, and be
            frozen alike. A `Parameter` that is shared on the meta device stays shared through
            `to_empty`.
        context: The `ParallelContext`; by default the current one.
    """
    parameter = _parameter_of(module, name)
    check_label("global_name", global_name, "a name, such as 'embedding.weight'")
    check_label("tie", tie, "a name, such as 'embedding.weight'")
    if init is not None and not callable(init):
        raise ArgumentError(f"init={init!r} is not callable. Pass one such as normal_init(0.02).")

    earlier = declarations_of(module).get(name)
    describes_shard = (split_dim, parts, expert_dim, partial_grad) != (None, 1, None, False)
    if earlier is not None and _has_fixed_shard(earlier, shard_specs_of(module)[name]):
        if describes_shard or context not in (None, earlier.coordinates.context):
            raise ArgumentError(_fixed_shard_message(module, name, earlier))
        spec = shard_specs_of(module)[name]
        declaration = earlier
    else:
        if context is None and earlier is not None:
            context = earlier.coordinates.context
        coordinates = Coordinates(context)
        split_dim = _dimension("split_dim", split_dim, parameter)
        expert_dim = _dimension("expert_dim", expert_dim, parameter)
        _check_split(parameter, split_dim, parts, expert_dim, partial_grad)
        spec = equal_share_spec(parameter.shape, coordinates, split_dim, parts, expert_dim)
        spec = replace(spec, partial_grad=bool(partial_grad))
        declaration = _with_shard(earlier, coordinates, spec, split_dim, expert_dim)

    declaration = _with_names_and_init(declaration, global_name, tie, init)
    if init is not None:
        declaration.fill(parameter, spec)
    _record_declaration(module, name, spec, declaration)


def declare_shard(
    module: nn.Module,
    name: str,
    spec: ShardSpec,
    coordinates: Coordinates,
    split_dim: int | None = None,
    expert_dim: int | None = None,
) -> None:
    """`declare` for a shard that is described already, and may have padding."""
    earlier = declarations_of(module).get(name)
    declaration = _with_shard(earlier, coordinates, spec, split_dim, expert_dim)
    _record_declaration(module, name, spec, declaration)


def _with_shard(
    earlier: Declaration | None,
    coordinates: Coordinates,
    spec: ShardSpec,
    split_dim: int | None,
    expert_dim: int | None,
) -> Declaration:
    """The declaration of the shard `spec`, with the names and `init` of any `earlier` one."""
    partial_sum = None
    if spec.partial_grad:
        partial_sum = PartialSum(coordinates, tensor_axis(spec), is_hook=True)
    return replace(
        earlier or Declaration(coordinates),
        coordinates=coordinates,
        partition_dim=-1 if split_dim is None else split_dim,
        partial_sum=partial_sum,
        expert_dim=expert_dim,
    )


def _has_fixed_shard(earlier: Declaration, spec: ShardSpec) -> bool:
    return earlier.is_of_layer or bool(spec.split_axes) or spec.partial_grad


def _fixed_shard_message(module: nn.Module, name: str, earlier: Declaration) -> str:
    kind = type(module).__name__
    if earlier.is_of_layer:
        return f"{kind} has sharded {name!r} itself. Declare only global_name, init or tie for it."
    return (
        f"The shard of {name!r} of {kind} is declared already. Declare it once; a later call may "
        "give only global_name, init or tie."
    )


def _with_names_and_init(
    declaration: Declaration, global_name: str | None, tie: str | None, init: InitMethod | None
) -> Declaration:
    """A copy of `declaration` with each of the other arguments that is not None."""
    global_name = global_name or declaration.global_name
    tie = tie or declaration.tie
    label = tie or global_name
    initializer = declaration.initializer
    if init is not None:
        initializer = Initializer(init, label or next_name(declaration.coordinates))
    elif initializer is not None and declaration.has_init and label:
        initializer = replace(initializer, name=label)
    return replace(
        declaration,
        global_name=global_name,
        tie=tie,
        initializer=initializer,
        has_init=declaration.has_init or init is not None,
    )


def equal_share_spec(
    shape: Sequence[int],
    coordinates: Coordinates,
    split_dim: int | None,
    parts: int = 1,
    expert_dim: int | None = None,
) -> ShardSpec:
    """The `ShardSpec` of an evenly split tensor of local `shape`. See `declare` for the rest."""
    spec = whole(shape)
    if split_dim is not None:
        axis = "tp" if expert_dim is None else "etp"
        ranks = coordinates.sizes[axis]
        spans = equal_shares(shape[split_dim] // parts, parts, ranks, coordinates.ranks[axis])
        spec = cut(with_item(shape, split_dim, ranks * shape[split_dim]), split_dim, spans)
    if expert_dim is not None:
        spec = of_stacked_experts(
            spec, expert_dim, coordinates.sizes["ep"], coordinates.ranks["ep"]
        )
    return spec


def _parameter_of(module: nn.Module, name: str) -> nn.Parameter:
    if not isinstance(module, nn.Module):
        raise ArgumentError(
            f"declare() got a {type(module).__name__}. Pass the module that holds the parameter, "
            "and the parameter's name."
        )
    own = {key: p for key, p in _torch_private.parameters_of(module).items() if p is not None}
    if not isinstance(name, str) or name not in own:
        fix = suggest(name, own) if own else "Pass the module that holds it directly."
        raise ArgumentError(f"{type(module).__name__} has no parameter {name!r} of its own. {fix}")
    if is_dtensor(own[name]) or _torch_private.fsdp_units([module]):
        raise ArgumentError(
            f"{name!r} of {type(module).__name__} is sharded by FSDP2 or DTensor already. "
            "Declare it before that."
        )
    if nn.parameter.is_lazy(own[name]):
        raise ArgumentError(
            f"{name!r} of {type(module).__name__} has no shape yet. Run the module once first."
        )
    return own[name]


def _dimension(argument: str, dim: int | None, parameter: torch.Tensor) -> int | None:
    """Check the dimension `dim` of `parameter`, and return it as a non-negative index."""
    if dim is None:
        return None
    count = parameter.dim()
    if whole_number(argument, dim, least=-count) >= count:
        raise ArgumentError(
            f"{argument}={dim} is not a dimension of a parameter of shape "
            f"{tuple(parameter.shape)}. Use one below {count}, or leave it out."
        )
    return int(dim) % count


def _check_split(
    parameter: torch.Tensor,
    split_dim: int | None,
    parts: int,
    expert_dim: int | None,
    partial_grad: bool,
) -> None:
    whole_number("parts", parts)
    if split_dim is None:
        if parts != 1:
            raise ArgumentError(f"parts={parts} divides a split dimension. Pass split_dim too.")
        return
    if parameter.shape[split_dim] % parts:
        raise ArgumentError(
            f"Dimension {split_dim} of a parameter of shape {tuple(parameter.shape)} cannot hold "
            f"equal shares of parts={parts}. Make it a multiple of {parts}."
        )
    if split_dim == expert_dim:
        raise ArgumentError(
            f"split_dim and expert_dim are both {split_dim}. Split each expert along another one."
        )
    if partial_grad:
        raise ArgumentError(
            f"partial_grad=True sums the gradients of copies, but with split_dim={split_dim} each "
            "rank holds other elements. Pass one of the two."
        )


def _record_declaration(
    module: nn.Module, name: str, spec: ShardSpec, declaration: Declaration
) -> None:
    """Store a parameter's declaration on `module`, and patch the module if it is not ours."""
    attributes = vars(module)
    specs = own_shard_specs(module)
    declarations = attributes.setdefault("_declarations", {})
    specs[name] = spec
    declarations[name] = declaration
    apply_declarations(module)
    mark_state_dict_of(module)

    is_patched = isinstance(_torch_private.parameters_of(module), _DeclaredParameterDict)
    if not is_patched and not declaration.is_of_layer:
        _torch_private.store_parameters_in(module, _DeclaredParameterDict(specs, declarations))
        _torch_private.override_convert(module, WeakMethod(_convert, module))
        module.register_load_state_dict_post_hook(_after_load)
        attributes["reset_parameters"] = WeakMethod(_reset_parameters, module)


class _DeclaredParameterDict(dict[str, torch.Tensor | None]):
    """A module's `_parameters`, which applies a declaration to any tensor put under its name.

    FSDP2, `deepcopy`, `load_state_dict(assign=True)` and plain assignment all write here, and
    torch has no hook that sees them all.
    """

    def __init__(
        self,
        specs: dict[str, ShardSpec],
        declarations: dict[str, Declaration],
        parameters: Mapping[str, torch.Tensor | None] | None = None,
    ) -> None:
        self._specs = specs
        self._declarations = declarations
        for name, parameter in (parameters or {}).items():
            self[name] = parameter

    def __setitem__(self, name: str, parameter: torch.Tensor | None) -> None:
        super().__setitem__(name, parameter)
        if name in self._declarations and isinstance(parameter, torch.Tensor):
            self._declarations[name].apply_to(parameter, self._specs[name])

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._specs, self._declarations, dict(self))


def _convert(module: nn.Module, *args: object, **kwargs: object) -> nn.Module:
    with converting(module):
        return _torch_private.convert(module, *args, **kwargs)


def _after_load(module: nn.Module, _incompatible_keys: object) -> None:
    apply_declarations(module)  # torch may have swapped other memory into the parameters


def _reset_parameters(module: nn.Module, *args: object, **kwargs: object) -> None:
    """Call the class's `reset_parameters`, if it has one, and then the declared initializers."""
    if hasattr(type(module), "reset_parameters"):
        # The class's method must not change a tied parameter that another module initialises.
        kept = []
        for declaration, parameter, _ in declared_parameters(module):
            if not declaration.may_fill(parameter):
                kept.append((local(parameter), local(parameter).clone()))
        type(module).reset_parameters(module, *args, **kwargs)  # type: ignore[attr-defined]
        for tensor, values in kept:
            tensor.copy_(values)
    initialize_all(module)
