"""The ring's hops as they are made on NCCL, here over Gloo."""

from unittest import mock

import pytest

import parallel_state as ps
from layers._ops import collectives
from tests.attention.cases import all_cases, check
from tests.ranks import run_ranks
from tests.training.nccl_model import recording_transfers, replay


@pytest.mark.parametrize("cp", [2, 3])
def test_a_hop_is_one_send_and_one_receive(cp):
    def body(rank):
        ps.initialize_model_parallel(context_parallel_size=cp)
        events = []
        as_on_nccl = mock.patch.object(collectives, "_runs_on_nccl", return_value=True)
        with as_on_nccl, recording_transfers(events):
            check("packed", all_cases()["packed"], cp_comm_type="p2p")
        peers = [[op[:2] for op in batch] for kind, batch in events if kind == "batch"]
        # The keys stop one rank short of home in each pass, and their gradients go all the way.
        assert peers == [[(True, (rank + 1) % cp), (False, (rank - 1) % cp)]] * (3 * cp - 2)
        return events

    replay(run_ranks(cp, body))
