"""The group for DeepSpeed's gradients, refused under layouts that it would train wrongly."""

from torch.distributed import ProcessGroup

from .._errors import LayoutError
from .._groups import require


def gradient_group(*, shards_over_cp: bool) -> ProcessGroup:
    """The DP x CP group. With `shards_over_cp`, the `mpu` also gives it as its DP group."""
    context = require("'dp_cp' group")
    layout = context.layout
    if layout.pp > 1:
        raise LayoutError(
            f"DeepSpeed cannot train pp={layout.pp} through mpu=: its engine neither runs the "
            "stages nor sums their tied weights. Use pp=1, or layers.Pipeline, or DeepSpeed's "
            "PipelineModule, which takes no mpu."
        )
    if (layout.ep, layout.etp) != (1, layout.tp):
        raise LayoutError(
            f"DeepSpeed cannot train ep={layout.ep}, etp={layout.etp} through mpu=: it would "
            "overwrite and average different experts as if they were copies. Leave both sizes out, "
            "or use layers.data_parallel()."
        )
    if max(layout.gtp, layout.egtp) > 1:
        raise LayoutError(
            f"DeepSpeed cannot train gtp={layout.gtp}, egtp={layout.egtp} through mpu=: it would "
            "count those ranks as both model-parallel and data-parallel. Leave both sizes out."
        )
    if layout.cp > 1 and not shards_over_cp:
        raise LayoutError(
            f"DeepSpeed cannot train cp={layout.cp} with this module as its mpu: ZeRO-3 reduces "
            "over get_data_parallel_group(), which leaves CP out. Pass "
            "mpu=parallel_state.compat.deepspeed_mpu."
        )
    return context.group("dp_cp")
