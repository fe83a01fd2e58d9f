"""The layers' differentiable operations, and the collectives inside them."""

from .attention import (
    CAUSAL,
    CP_COMM_TYPES,
    NO_WINDOW,
    Attention,
    Packing,
    ScoreBias,
    Visibility,
)
from .autocast import is_autocast_on, without_autocast
from .box_exchange import BoxExchange
from .chain import project
from .checks import is_among, require_all, require_indices
from .collectives import all_reduce_
from .context_parallel import (
    Cut,
    checked_boundaries,
    positions,
    require_even_chunks,
    split_sequence,
)
from .cross_entropy import vocab_parallel_cross_entropy
from .delayed_wgrad import (
    DelayedWgrad,
    WgradQueue,
    compute_wgrads,
    require_no_delayed_wgrads,
)
from .experts import (
    MOST_GROUPS,
    Dispatch,
    DispatchGroups,
    GroupedProjection,
    PaddedRows,
    RouterScoring,
    RowGroups,
    with_loss,
)
from .fingerprint import Fingerprint, checksum, measure, read, tolerance_for, tolerance_of
from .gradients import MainGrad, SumOverHolders, gradient_of
from .linear_cross_entropy import linear_cross_entropy
from .mappings import (
    all_to_all,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    gather_from_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
    scatter_to_sequence_parallel_region,
    scatter_to_tensor_model_parallel_region,
)
from .norm import Normalize
from .parallel_projection import TensorParallel, projection_for
from .projection import Parameters, Projection
from .recompute import checkpoint
from .shared_inputs import InputSample, shared_input, take_input_samples
