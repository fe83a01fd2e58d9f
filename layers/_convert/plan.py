"""Reading a plan: each module's and parameter's style, in the words of transformers' `tp_plan`."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from parallel_state import ArgumentError, LayoutError
from parallel_state._validation import one_of

from . import transformers_private
from .conversion import Conversion, Holder, own_parameters


class LinearStyle(NamedTuple):
    """How a linear layer is split.

    Attributes:
        mode: The `parallel_mode`.
        is_whole_outside: A column gathers its output, or a row takes a whole input.
        parts: A column's output is this many blocks, and each rank has its share of each.
    """

    mode: str | None = None
    is_whole_outside: bool = False
    parts: int = 1


LINEAR_STYLES = {
    "colwise": LinearStyle("column"),
    "unit_colwise": LinearStyle("column"),
    "packed_colwise": LinearStyle("column", parts=2),
    "colwise_gather_output": LinearStyle("column", is_whole_outside=True),
    "rowwise": LinearStyle("row"),
    "unit_rowwise": LinearStyle("row"),
    "rowwise_split_input": LinearStyle("row", is_whole_outside=True),
}
EMBEDDING_STYLES = ("embedding_rowwise", "embedding_colwise")
PARTIAL = "replicated_with_grad_allreduce"
LATENT = "mla_kv_a_proj"
WHOLE_STYLES = ("replicate", "local_params")
# The layout splits stacked experts, whatever a plan says of them.
EXPERT_STYLES = ("moe_tp_experts", "grouped_gemm", "ep_dispatch_experts", "packed_rowwise")
_STYLES = (*LINEAR_STYLES, *EMBEDDING_STYLES, PARTIAL, LATENT, *WHOLE_STYLES, *EXPERT_STYLES)

Styles = dict[nn.Module | Holder, str]


def read_plan(conversion: Conversion, plan: Mapping[str, str] | None) -> Styles:
    """The styles by `plan`, or else by the `tp_plan` of each of transformers' models inside."""
    models = transformers_private.outermost_models(conversion.model)
    if plan is not None:
        return _read_users_plan(conversion, plan, models)
    styles: Styles = {}
    for model in models:
        styles |= _matches(_targets(conversion, model), transformers_private.tp_plan_of(model))
    if conversion.sizes["tp"] > 1 and not any(map(transformers_private.has_own_plan, models)):
        raise LayoutError(
            f"{type(conversion.model).__name__} has no tp_plan for its layers, so tp="
            f"{conversion.sizes['tp']} would only repeat the work. Pass a plan, such as "
            "plan={'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}, or plan={} to split none."
        )
    return styles


def _read_users_plan(conversion: Conversion, plan: Mapping[str, str], models: list[Any]) -> Styles:
    if not isinstance(plan, Mapping) or not all(isinstance(key, str) for key in plan):
        raise ArgumentError(
            f"plan={plan!r} is not valid. Pass a dictionary from paths to styles, such as "
            "{'layers.*.up': 'colwise'}."
        )
    # Paths may start at a model inside, as a configuration's do. One plan then also serves with
    # and without peft's wrapper.
    bases = [model.base_model for model in models]
    targets: dict[str, nn.Module | Holder] = {}
    for root in (*bases, *models, conversion.model):
        targets |= _targets(conversion, root)
    patterns = {pattern_of(path) for path in targets}
    # A family's own plan also names layers that only some of its models have.
    own = {key for one in (*bases, *models) for key in transformers_private.tp_plan_of(one)}
    for key, style in plan.items():
        one_of(f"plan[{key!r}]", style, _STYLES)
        if key not in targets and key not in patterns and key not in own:
            close = difflib.get_close_matches(key, patterns, n=1)
            raise ArgumentError(
                f"plan has {key!r}, but the model has no such module or parameter. "
                + (f"Did you mean {close[0]!r}?" if close else "Write * for each number in a path.")
            )
    return _matches(targets, plan)


def _targets(conversion: Conversion, root: nn.Module) -> dict[str, nn.Module | Holder]:
    """The modules and parameters that a plan can name, by their paths from `root`."""
    targets: dict[str, nn.Module | Holder] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        if module in conversion.paths:
            targets[path] = module
            for name, _ in own_parameters(module):
                targets[f"{path}.{name}".lstrip(".")] = module, name
    return targets


def _matches(targets: Mapping[str, nn.Module | Holder], plan: Mapping[str, str]) -> Styles:
    """A target may have several paths, of which any may match. A number wins over a *."""
    by_pattern = {
        one: plan[key] for path, one in targets.items() if (key := pattern_of(path)) in plan
    }
    return by_pattern | {one: plan[path] for path, one in targets.items() if path in plan}


def pattern_of(path: str) -> str:
    """`path` with * for each number."""
    return ".".join("*" if re.fullmatch(r"\d+", part) else part for part in path.split("."))
