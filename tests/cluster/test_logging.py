"""What joining a job and the accessors say on the `parallel_state` logger."""

import logging.handlers

import torch

import parallel_state as ps
from tests.ranks import on_ranks


def listen():
    """Gives a list, which fills with the logger's records."""
    handler = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger("parallel_state").addHandler(handler)
    logging.getLogger("parallel_state").setLevel(logging.INFO)
    return handler.buffer


@on_ranks(1, backend=None)
def test_joining_logs_the_launcher_the_rank_the_device_and_the_back_end(rank):
    records = listen()
    device = ps.init_distributed("gloo").device
    ps.init_distributed()
    assert [(record.levelname, record.getMessage()) for record in records] == [
        ("INFO", f"Launcher local: rank 0 of 1, device {device}, back end gloo (asked for).")
    ]


@on_ranks(1)
def test_accessors_with_no_context_log_once_and_never_in_a_graph(rank):
    records = listen()
    scale = torch.compile(
        lambda x: x * ps.get_tensor_model_parallel_world_size(), fullgraph=True, backend="eager"
    )
    assert scale(torch.ones(())) == 1
    assert not records
    assert (ps.get_data_parallel_world_size(), ps.get_context_parallel_rank()) == (1, 0)
    (record,) = records
    assert "alone and has no context" in record.getMessage()
