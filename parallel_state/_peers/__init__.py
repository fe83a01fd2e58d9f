"""Ranks that act together: agreeing, gathering, and naming a rank that is missing."""

from . import missing_ranks
from .audit_channel import AuditChannel, Finding, is_audited
from .call_log import CallLog, SharedCall, start_world_log, world_log
from .collectives import collective_device, world_group
from .error_propagation import ErrorPropagation
from .peers import Peers, Settings
from .roll_call import Proposal, RollCall
from .step_calls import stop_step_monitor, wait_for
from .store import REQUESTS_PER_SECOND, is_first, within
from .store_transport import StoreTransport
