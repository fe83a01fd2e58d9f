"""What a communicator needs beyond its ranks: NCCL's options, its network, UCC's environment."""

import os
import warnings
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import _torch_private
from .._errors import ArgumentError
from .._topology import Options, Role, RoleTable, Tuning, check_tuning, read_config

BLOCK_VARIABLE = "NUM_GPUS_PER_IB_BLOCK"
_SHARP_ROLES = {"dp": "dp_cp_no_gtp", "dp_replica": "inter_edp"}
_MOST_CTAS = 64  # NCCL's default for max_ctas

# NCCL lets each of these variables overrule the option, on every communicator of the process.
_REFUSED_WITH = {"net_name": "NCCL_NET", "collnet_enable": "NCCL_COLLNET_ENABLE"}
_WARNED_WITH = {key: f"NCCL_{key.upper()}" for key in ("cga_cluster_size", "min_ctas", "max_ctas")}

#: Megatron's settings for pipeline sends over UCC: asynchronous, over InfiniBand, and on no SM.
UCC_ENVIRONMENT = {
    "TORCH_UCC_BLOCKING_WAIT": "none",
    "UCC_EC_CUDA_STREAM_TASK_MODE": "driver",
    "UCC_CL_BASIC_TLS": "^sharp,nccl",
    "UCX_TLS": "ib,cuda_copy",
    "UCX_RNDV_THRESH": "0",
    "UCX_NET_DEVICES": "all",
    "NSYS_UCP_COMM_PARAMS": "1",
}


class Tunings:
    """The NCCL options of one context. They are read once, so that a rebuild gets the same."""

    def __init__(self, options: Options, table: RoleTable) -> None:
        path = options.nccl_communicator_config_path
        self.from_file = {} if path is None else read_config(path)
        self.by_role: dict[str, Tuning] = {}  # for a role that was added with options of its own
        self.block = ib_block()
        self._high_priority = set(options.high_priority_stream_groups or ())
        self._sharp_role = None
        if options.use_sharp:
            self._sharp_role = table.resolve(_SHARP_ROLES[options.sharp_enabled_group or "dp"])

    def settings(self) -> dict[str, str]:
        """What ranks must agree on: the file's content, and not its path."""
        listed = [
            f"{group}.{key}={value}"
            for group, tuning in self.from_file.items()
            for key, value in tuning.items()
        ]
        return {
            "the file nccl_communicator_config_path": f"[{', '.join(sorted(listed))}]",
            BLOCK_VARIABLE: str(self.block or "unset"),
        }

    def of(self, role: Role) -> Tuning:
        """The options that `role` has of its own."""
        if role.name in self.by_role:
            return self.by_role[role.name]
        tuning = dict(self.from_file.get(role.megatron_name or "", {}))
        if role.megatron_name in self._high_priority:
            tuning["is_high_priority_stream"] = True
        if role.name == self._sharp_role:
            tuning["collnet_enable"] = 1
        return tuning


def get_nccl_options(pg_name: str, nccl_comm_cfgs: Mapping[str, Mapping[str, object]]) -> Any:
    """The `pg_options` that Megatron's configuration gives a group, or None without an entry.

    Use it for a group of your own. Ours get their options from `nccl_communicator_config_path`, a
    YAML file with the same entries. An entry may set:

    - `min_ctas` and `max_ctas`: 1 or more. NCCL refuses a minimum alone, so its default maximum,
      64, is added to one.
    - `cga_cluster_size`: 0 to 8.
    - `net_name`: IB or Socket.
    - `is_high_priority_stream`: true or false.

    The entries, and `high_priority_stream_groups`, have Megatron's names for the groups:

    | Megatron's name | Our groups |
    |---|---|
    | `dp`, `cp`, `pp`, `ep`, `tp_dp`, `intra_dp_cp` | The same |
    | `dp_cp` | `dp_cp`, the dense all-gather groups, and `dynamic_N` |
    | `tp`, `tp_cp`, `tp_dp_cp` | The same, and the amax groups over those ranks |
    | `tp_cp` | Also `tp_dynamic_N` |
    | `mp`, `hcp` | `mp` and `tp_pp`, `hcp_N` |
    | `embd`, `pos_embd` | `embedding`, `position_embedding` |
    | `ep_tp`, `tp_ep_mp`, `tp_ep_pp` | `etp`, `etp_ep`, `etp_ep_pp` |
    | `ep_dp` | `edp` and `expert_param_all_gather` |
    | `intra_ep_dp`, `inter_ep_dp` | `intra_edp`, `inter_edp` and `inter_dp_cp` |
    | `intra_dist_opt_instance` | `optimizer_instance` |
    | `gtp_remat`, `expt_gtp_remat`, `tp_ep_gtp_remat_pp` | `gtp`, `egtp`, `etp_ep_egtp_pp` |
    | `gtp_remat_dp`, `gtp_remat_dp_cp`, `ep_gtp_remat_dp` | Under GTP: `dp`, `dp_cp`, `edp` |

    Under GTP, `dp`, `dp_cp` and `ep_dp` mean our groups that end in `_no_gtp`. In the file, a name
    that Megatron has retired is ignored with a warning. So are options for a group that does not
    run on NCCL.

    Args:
        pg_name: The group's name in Megatron's YAML file, such as "dp_cp".
        nccl_comm_cfgs: That file's content.
    """
    if pg_name not in nccl_comm_cfgs:
        return None
    return nccl_options(check_tuning(pg_name, nccl_comm_cfgs[pg_name] or {}))


def nccl_options(tuning: Tuning, timeout: timedelta | None = None) -> Any:
    """A new `ProcessGroupNCCL.Options`. Torch writes into it, so two groups must not share one."""
    if not hasattr(dist, "ProcessGroupNCCL"):
        raise ArgumentError(
            f"The options {tuning} need NCCL, which this build of torch lacks. Install a CUDA "
            "build."
        )
    config = dict(tuning)
    is_high_priority = bool(config.pop("is_high_priority_stream", False))
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=is_high_priority)
    if "min_ctas" in config:  # NCCL compares it with max_ctas before it fills in the default
        config.setdefault("max_ctas", max(int(config["min_ctas"]), _MOST_CTAS))
    for key, value in config.items():
        if not hasattr(options.config, key):
            raise ArgumentError(
                f"This build of torch cannot set NCCL's {key}. Upgrade it, or leave that option "
                "out."
            )
        setattr(options.config, key, value)
    if timeout is not None:
        _torch_private.set_options_timeout(options, timeout)
    return options


def check_environment(group: str, tuning: Tuning) -> None:
    """Refuse an environment in which NCCL would drop one of the options of `group`."""
    for key, value in tuning.items():
        variable = _REFUSED_WITH.get(key) or _WARNED_WITH.get(key, "")
        found = os.environ.get(variable)
        # Switches have few SHARP slots, so the variable is harmful even when it agrees.
        if found is None or (found.lower() == str(value).lower() and key != "collnet_enable"):
            continue
        message = (
            f"The {group!r} group asks for {key}={value}, but NCCL applies {variable}={found} "
            f"to every communicator instead. Unset {variable}."
        )
        if key in _REFUSED_WITH:
            raise ArgumentError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def ib_block() -> int | None:
    """How many consecutive ranks an InfiniBand fabric joins, on a cluster that has several."""
    text = os.environ.get(BLOCK_VARIABLE, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise ArgumentError(
            f"{BLOCK_VARIABLE}={text!r} is not valid: set it to a whole number above 0, or unset "
            "it."
        )
    return int(text) if text else None


def network_tuning(ranks: Sequence[int], block: int | None) -> Tuning:
    """NCCL's network for ascending `ranks`: InfiniBand within one block, and sockets across."""
    if block is None:
        return {}
    is_in_one_block = ranks[0] // block == ranks[-1] // block
    return {"net_name": "IB" if is_in_one_block else "Socket"}
