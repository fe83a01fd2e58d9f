"""The FP8 recipes, which say how scales are chosen. Their fields are Transformer Engine's."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch

from parallel_state import ArgumentError
from parallel_state._validation import one_of, whole_number


class _Limits(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """The FP8 types of a recipe.

    Attributes:
        E4M3: E4M3 for activations, weights and gradients.
        E5M2: Every recipe refuses it, because the forward pass needs E4M3's precision.
        HYBRID: E4M3 for activations and weights, and E5M2 for gradients.
    """

    E4M3 = _Limits(448.0, 448.0)
    E5M2 = _Limits(57344.0, 57344.0)
    HYBRID = _Limits(448.0, 57344.0)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return Format, (tuple(self.value),)  # a plain tuple, so that no pickle names `_Limits`


# TE's own recipes always have objects in these, which choose how its products accumulate.
_GEMM_FIELDS = ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad")
# Fields of TE's recipes that are implemented only at their default.
_FIXED = {"fp8_dpa": False, "fp8_mha": False, **dict.fromkeys(("backward_override", *_GEMM_FIELDS))}


def _require_implemented(field: str, value: object) -> None:
    if field in _FIXED and value != _FIXED[field]:
        raise ArgumentError(f"{field}={value!r} is not implemented. Leave it at {_FIXED[field]}.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The base class of the recipes. They are immutable, and have Transformer Engine's methods.

    Args:
        fp8_dpa, fp8_mha: FP8 attention is not implemented, so they must be False.
        backward_override, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: Not implemented, so they
            must be None.
    """

    fp8_dpa: bool = dataclasses.field(default=False, repr=False)
    fp8_mha: bool = dataclasses.field(default=False, repr=False)
    backward_override: str | None = dataclasses.field(default=None, repr=False)
    fp8_gemm_fprop: None = dataclasses.field(default=None, repr=False)
    fp8_gemm_dgrad: None = dataclasses.field(default=None, repr=False)
    fp8_gemm_wgrad: None = dataclasses.field(default=None, repr=False)

    @classmethod
    def delayed(cls) -> bool:
        """Whether it is `DelayedScaling`."""
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        """Whether it is `Float8CurrentScaling`."""
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        """Whether it is either of those two, which have one scale for a tensor."""
        return cls.delayed() or cls.float8_current_scaling()

    @classmethod
    def float8_block_scaling(cls) -> bool:
        """Whether it is `Float8BlockScaling`."""
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        """Whether it is `MXFP8BlockScaling`."""
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        """False, since NVFP4 is not implemented."""
        return False

    @classmethod
    def custom(cls) -> bool:
        """False, since custom recipes are not implemented."""
        return False

    def __post_init__(self) -> None:
        fields = vars(self)
        if "fp8_format" not in fields:
            raise ArgumentError("Recipe is a base class. Make one such as Float8CurrentScaling().")
        # By name, so that TE's own `Format` is accepted.
        name = getattr(fields["fp8_format"], "name", fields["fp8_format"])
        if name not in ("E4M3", "HYBRID"):
            raise ArgumentError(
                f"fp8_format={fields['fp8_format']!r} is not supported: the forward pass needs "
                "E4M3's precision. Use Format.HYBRID or Format.E4M3."
            )
        fields["fp8_format"] = Format[name]
        for field in _FIXED:
            _require_implemented(field, fields[field])


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """Delayed scaling: a tensor's scale is `format max / amax / 2**margin`, from earlier steps.

    A layer keeps this state in `fp8_meta["scaling_fwd"]` and `fp8_meta["scaling_bwd"]`. Each has an
    `amax_history` and a `scale`, with Transformer Engine's columns and order of history. The state
    follows `to(device)` and `deepcopy`, and `reset_parameters()` clears it. It is no buffer, so
    neither `bfloat16()` nor DDP's broadcast touches it. An update advances only the layers that
    ran, so an expert that got no tokens keeps its history.

    A gradient has no history until an update has seen a finite amax above zero. Until then, and
    always in evaluation mode, its scale is the largest power of two that fits it. Finding that
    takes one more pass over the gradient, and no wait for the device.

    Args:
        margin: How many powers of two to leave free above the amax.
        fp8_format: `Format.HYBRID` or `Format.E4M3`.
        amax_history_len: How many steps' amaxes are kept. A loaded history must have this length.
        amax_compute_algo: "max", "most_recent", or a function from one layer's history to its
            amaxes.
        scaling_factor_compute_algo: A function of `(amax, old_scale, fp8_max, recipe)` that gives
            the scales.
        reduce_amax: Share amaxes, and so scales, over the amax group. Sequence parallelism needs
            it, since that gathers several ranks' FP8 shards into one tensor with one scale.
        fp8_dpa, fp8_mha, backward_override, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: Not
            implemented: see `Recipe`.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[torch.Tensor], torch.Tensor] = "max"
    scaling_factor_compute_algo: Callable[..., torch.Tensor] | None = None
    reduce_amax: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if whole_number("margin", self.margin, 0) > 126:
            raise ArgumentError(
                f"margin={self.margin} is a power of two beyond float32. Use 0 to 126."
            )
        whole_number("amax_history_len", self.amax_history_len)
        if not callable(self.amax_compute_algo):
            one_of("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        function = self.scaling_factor_compute_algo
        if function is not None and not callable(function):
            raise ArgumentError(
                f"scaling_factor_compute_algo={function!r} is not callable. "
                "Pass a function of (amax, old_scale, fp8_max, recipe), or None."
            )


@dataclass(frozen=True)
class Float8CurrentScaling(Recipe):
    """Current scaling: one scale per tensor, from the tensor itself. It has no state.

    Args:
        use_power_2_scales: Round each scale down to a power of two.
        fp8_format: `Format.HYBRID` or `Format.E4M3`.
        fp8_dpa, fp8_mha, backward_override, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: Not
            implemented: see `Recipe`.
    """

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID


@dataclass(frozen=True)
class Float8BlockScaling(Recipe):
    """Block scaling: one scale per 128 values along the summed dimension, or per 128 x 128 tile.

    Args:
        use_f32_scales: Allow any scale, and not only powers of two.
        fp8_format: `Format.E4M3` or `Format.HYBRID`.
        x_block_scaling_dim: For inputs: 1 for runs of values, or 2 for tiles.
        w_block_scaling_dim: For weights: 1 or 2. At most one of the three operands can have tiles.
        grad_block_scaling_dim: For gradients: 1 or 2.
        fp8_dpa, fp8_mha, backward_override, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: Not
            implemented: see `Recipe`.
    """

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        names = ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim")
        tiled = [name for name in names if one_of(name, getattr(self, name), (1, 2)) == 2]
        if len(tiled) > 1:
            raise ArgumentError(
                f"{' and '.join(tiled)} are 2, but a product cannot have tiles on both sides. "
                "Set all but one of them to 1."
            )


@dataclass(frozen=True)
class MXFP8BlockScaling(Recipe):
    """MXFP8: one power-of-two scale per 32 values along the summed dimension.

    Args:
        margin: Accepted because Transformer Engine has it. It must be 0.
        fp8_format: `Format.E4M3` or `Format.HYBRID`.
        enable_2d_quantization: Give weights one scale per tile of 32 x 32 instead.
        fp8_dpa, fp8_mha, backward_override, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: Not
            implemented: see `Recipe`.
    """

    margin: int = 0
    fp8_format: Format = Format.E4M3
    enable_2d_quantization: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.margin != 0:
            raise ArgumentError(
                f"margin={self.margin!r} has no effect on MXFP8 scales. Leave it at 0."
            )


AnyRecipe = DelayedScaling | Float8CurrentScaling | Float8BlockScaling | MXFP8BlockScaling
_RECIPES = (DelayedScaling, Float8CurrentScaling, Float8BlockScaling, MXFP8BlockScaling)


class _FrozenError(ArgumentError, dataclasses.FrozenInstanceError):
    """A recipe's field was changed."""


def _refuse_change(recipe: Recipe, name: str, value: Any) -> None:
    """A recipe's `__setattr__`. TE's programs assign to fields, often the value that they have."""
    _require_implemented(name, value)
    if type(recipe) not in _RECIPES and name not in recipe.__dataclass_fields__:
        object.__setattr__(recipe, name, value)  # a subclass's own attribute
    elif getattr(recipe, name, dataclasses.MISSING) != value:
        raise _FrozenError(
            f"{name} cannot be set on a {type(recipe).__name__}, since layers keep the recipe that "
            "they ran with. Pass it to the constructor, or use dataclasses.replace()."
        )


for _kind in _RECIPES:
    _kind.__setattr__ = _refuse_change  # type: ignore[method-assign,assignment]
# Users' pickles then name the public package, and survive a move of this file.
for _public in (Format, Recipe, *_RECIPES):
    _public.__module__ = "fp8"


def as_recipe(recipe: object) -> AnyRecipe:
    """Return `recipe`, converted to this package's class if it is one of Transformer Engine's."""
    if isinstance(recipe, _RECIPES):
        return recipe
    theirs = [
        base.__name__
        for base in type(recipe).__mro__
        if base.__module__.startswith("transformer_engine")
    ]
    for kind in _RECIPES:
        if kind.__name__ in theirs:
            names = [one.name for one in dataclasses.fields(kind) if one.name not in _GEMM_FIELDS]
            return kind(**{name: getattr(recipe, name) for name in names if hasattr(recipe, name)})
    raise ArgumentError(
        f"recipe={recipe!r} is not supported. Pass an instance of "
        f"{', '.join(k.__name__ for k in _RECIPES)}."
    )


def gradient_dtype(recipe: AnyRecipe) -> torch.dtype:
    return torch.float8_e5m2 if recipe.fp8_format is Format.HYBRID else torch.float8_e4m3fn
