"""A context's groups as megatron-core's `ProcessGroupCollection`."""

import dataclasses
import importlib
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch.distributed as dist

from .._errors import StateError
from .._groups import numbered
from .._topology import Layout, Options, replaced_megatron_release, require_served_by

_Groups = Mapping[str, dist.ProcessGroup]  # by role

# Our role for each field that holds one group, in any of the releases 0.16 to 0.21.
_ROLES = {
    "tp": "tp",
    "pp": "pp",
    "mp": "mp",
    "cp": "cp",
    "tp_cp": "tp_cp",
    "tp_dp_cp": "tp_dp_cp",
    "embd": "embedding",
    "pos_embd": "position_embedding",
    "gtp_remat": "gtp",
    "dp": "dp_no_gtp",
    "dp_gtp_remat": "dp",
    "dp_cp": "dp_cp_no_gtp",
    "dp_cp_gtp_remat": "dp_cp",
    "dp_cp_ag": "param_all_gather",
    "intra_dp_cp": "intra_dp_cp_no_gtp",
    "intra_dp_cp_gloo": "intra_dp_cp_gloo",
    "inter_dist_opt": "inter_dp_cp",
    "intra_dist_opt": "optimizer_instance",
    "ep": "ep",
    "expt_tp": "etp",
    "tp_ep": "etp_ep",
    "tp_ep_pp": "etp_ep_pp",
    "tp_ep_pp_with_egtp_remat": "etp_ep_egtp_pp",
    "expt_gtp_remat": "egtp",
    "expt_dp": "edp_no_gtp",
    "expt_dp_gtp_remat": "edp",
    "expt_dp_ag": "expert_param_all_gather",
    "intra_expt_dp": "intra_edp_no_gtp",
    "intra_expt_dp_gloo": "intra_edp_gloo",
    "inter_expt_dist_opt": "inter_edp",
}


def collection_of(groups: _Groups, layout: Layout, options: Options) -> Any:
    """`groups` as the installed release's collection. A group that this rank lacks is None."""
    try:
        config = importlib.import_module("megatron.core.process_groups_config")
    except ImportError as error:
        raise StateError(
            f"process_group_collection() needs megatron-core, which cannot be imported ({error}). "
            "Install a release from 0.16 to 0.21."
        ) from error
    names = [field.name for field in dataclasses.fields(config.ProcessGroupCollection)]
    info = importlib.import_module("megatron.core.package_info")
    require_served_by((info.MAJOR, info.MINOR), layout, options)

    values: dict[str, object] = {name: groups.get(role) for name, role in _ROLES.items()}
    values["hcp"] = list(numbered(groups, "hcp_").values()) or None
    values["dynamic_cp"] = numbered(groups, "dynamic_")
    values["dynamic_tp_cp"] = numbered(groups, "tp_dynamic_")
    if unknown := [name for name in names if name not in values]:
        warnings.warn(
            f"The installed megatron-core is newer than 0.21, and its collection has the fields "
            f"{unknown}, which are left unset. Set those that your model uses.",
            RuntimeWarning,
            stacklevel=3,
        )
    _ensure_memory_buffer(config.parallel_state)
    return config.ProcessGroupCollection(**{name: values[name] for name in names if name in values})


def _ensure_memory_buffer(module: ModuleType) -> None:
    """Make the scratch buffer in Megatron's `parallel_state`, which its layers always use.

    Only its initializer makes that buffer, and it refuses to make a second. So the one that is made
    here is destroyed if the initializer runs later.
    """
    if replaced_megatron_release() or module._GLOBAL_MEMORY_BUFFER is not None:
        return
    make = module._set_global_memory_buffer

    def replace() -> None:
        vars(module)["_set_global_memory_buffer"] = make
        module.destroy_global_memory_buffer()
        make()

    make()
    vars(module)["_set_global_memory_buffer"] = replace
