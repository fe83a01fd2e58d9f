"""The layouts that each release of megatron-core can serve."""

import sys

from .._errors import LayoutError
from .layout import Layout
from .options import Options


def replaced_megatron_release() -> tuple[int, int] | None:
    """The version of megatron-core whose `parallel_state` we have replaced, if we have."""
    release = getattr(sys.modules.get("megatron.core.parallel_state"), "_release", None)
    return None if release is None else release.version


def require_served_by(release: tuple[int, int], layout: Layout, options: Options) -> None:
    """Refuse groups that an older megatron-core would misread, and so sum gradients wrongly."""
    installed = "megatron-core {}.{}".format(*release)
    if release < (0, 19) and max(layout.gtp, layout.egtp) > 1:
        raise LayoutError(
            f"The layout has gtp={layout.gtp} and egtp={layout.egtp}, but {installed} knows no "
            "GTP. Install 0.19 or later, or leave those sizes out."
        )
    dense = options.num_distributed_optimizer_instances
    if release < (0, 21) and options.expert_instances != dense:
        raise LayoutError(
            f"There are {dense} optimizer instances for dense layers and "
            f"{options.expert_instances} for experts, but {installed} has one number for both. "
            "Install 0.21, or make them equal."
        )
