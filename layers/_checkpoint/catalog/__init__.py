"""The state of a model and its optimisers on its way between layouts.

Each rank lists the boxes that it holds in a `LocalShards`. `GlobalShards` merges those lists into
one `Catalog` of whole tensors, from which each rank's `StateLoader` works out the copies that fill
its model. A checkpoint puts files between the two ends, and `reshard` puts messages, which is why
they give the same result. `full_state_dict` reads every tensor of the catalog whole.
"""

from .fp8_state import gather_fp8_state, local_fp8_state
from .global_shards import GlobalShards
from .loader import LoaderReport, StateLoader, find_mismatches, summarize, unexpected_tensors
from .local_shards import LocalShards, ShardList
from .parts import Part, ReadItem, ReadPlan
from .schema import SECTIONS, Catalog, StoredBox
