"""What differs between torch's releases, and every use of its private interfaces."""

from .attention import (
    Varlen,
    biased_attention,
    biased_attention_backward,
    cudnn_for_round_lengths,
    flash_attention,
    flash_attention_backward,
    has_biased_attention,
    has_flash_attention,
)
from .autograd import (
    AutogradContext,
    after_backward_pass,
    after_outermost_backward_pass,
    are_plain_tensors,
    backward_pass_id,
    base_of,
    break_graph,
    called_while_tracing,
    function_result,
    gradient_hooks,
    inside_autograd_function,
    looked_up_indices,
    may_be_checkpointed,
    never_compiled,
    reconnect_gradient_hooks,
    wanted_gradients,
    writes_to,
)
from .call_stack import is_stepped_by_torchs_scaler, running_checkpoints
from .dcp import (
    ShardMark,
    mark_of,
    optimizers_being_read,
    wants_full_state_dict,
    with_mark,
    without_mark,
)
from .ddp import (
    expect_running_pass,
    mark_ready,
    new_ddp,
    rebuild_buckets,
    reduce_in_next_backward,
    reduce_now,
    reduced_parameters,
    remove_reducer_hooks,
    replace_reducer,
    sharing_outputs,
)
from .distributed import (
    all_gather,
    close_connections,
    forget_device_meshes,
    group_counter,
    group_named,
    guesses_device,
    is_communication_error,
    live_groups,
    members_of,
    reduce_scatter,
    selected_gpu,
    set_group_counter,
    set_options_timeout,
    suspendable_backend,
    timeout_of,
    unbound_world,
)
from .flight_recorder import (
    Operation,
    communication_progress,
    observing_sends,
    recorded_operations,
    recorder_switched_off_by,
    unfinished_operations,
)
from .fsdp import (
    abandon_passes,
    asked_to_reshard,
    averages_gradients,
    end_backward_pass,
    fsdp_units,
    fully_shard,
    groups_with_headers,
    keeping_copies,
    one_rank_mesh,
)
from .kernels import (
    BlockScaled,
    allows_tf32,
    assert_on_device,
    block_scaled_mm,
    fused_rms_norm,
    fused_rms_norm_backward,
    has_fused_rms_norm,
    is_capturing,
    norms,
    reshape_result,
    scale_,
    scaled_mm,
)
from .modules import (
    ObservantModule,
    PassThroughWrapper,
    children_of,
    convert,
    forward_hooks,
    forward_pre_hooks,
    is_compiled,
    override_convert,
    parameters_of,
    replace_data,
    share_hooks,
    store_parameters_in,
    tensors_of,
    tensors_within,
    unwrapped,
    wrapped_key,
)
from .optimizers import (
    NoCollectivesMode,
    OpenGradScaler,
    hook_optimizers,
    step_pre_hooks,
)
from .releases import why_untested
from .selective import in_selective_checkpoint, works_in_place
