"""The public names that need torch."""

from ._accessors.buffers import *
from ._accessors.groups import *
from ._accessors.pipeline import *
from ._accessors.ranks import *
from ._context import ParallelContext as ParallelContext
from ._current import current as current
from ._current import use as use
from ._initialize import create_context as create_context
from ._initialize import destroy_model_parallel as destroy_model_parallel
from ._initialize import initialize_model_parallel as initialize_model_parallel
from ._initialize import update_pg_timeout as update_pg_timeout
from ._launch.join import init_distributed as init_distributed
from ._options import default_embedding_ranks as default_embedding_ranks
from ._options import default_position_embedding_ranks as default_position_embedding_ranks
from ._tuning import get_nccl_options as get_nccl_options
from .rng._stream import manual_seed as manual_seed
