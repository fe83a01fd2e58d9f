"""Planted faults are reported with each side's line, in jobs whose ranks the command chooses."""

import re

import pytest

from tests.dry_run.command import PRELUDE, dry_run, on_the_null_gpu

pytestmark = on_the_null_gpu

BOTH_SEND_FIRST = """peer = rank ^ 1
works = [dist.isend(ones(), peer), dist.irecv(ones(), peer)]
"""
TAGS = """if rank % 2:
    works = [dist.irecv(ones(count), rank - 1, tag=count) for count in (8, 4)]
else:
    works = [dist.isend(ones(count), rank + 1, tag=count) for count in (4, 8)]
"""
# The first two calls connect both groups, so only the rule about order can find it.
CROSSED_GROUPS = """first, second = dist.new_group(group_desc="a"), dist.new_group(group_desc="b")
for group in (first, second): dist.all_reduce(ones(), group=group)
if rank % 2: dist.all_reduce(ones(), group=second, async_op=True)
dist.all_reduce(ones(), group=first, async_op=True)
if not rank % 2: dist.all_reduce(ones(), group=second, async_op=True)
"""
ANOTHER_DTYPE = """dist.all_reduce(ones(4, torch.bfloat16 if rank else torch.float32))
"""
GPT = """import layers, parallel_state as ps
def train(tp=1, pp=1, cp=1, **options):
    ps.initialize_model_parallel(tp, pp, context_parallel_size=cp)
    gpt = layers.GPT(64, 32, 4, 4, device="cuda", backend="torch", **options)
    pipeline = layers.Pipeline(gpt, lambda y, t: gpt.loss(y, t).sum(), microbatches=4)
    tokens = [torch.zeros(32, 1, dtype=torch.long, device="cuda")] * 4
    return pipeline.step(tokens, tokens, step=0)
"""
# Only one rank of the last stage takes part in it.
LOGS_ON_ONE_RANK = f"""{GPT}loss = train(tp=2, pp=4)
if ps.is_pipeline_last_stage() and ps.get_data_parallel_rank() == 0:
    dist.all_reduce(loss, group=ps.get_data_parallel_group())
"""
CP_TYPES = f"""{GPT}train(cp=2, cp_comm_type="all_gather" if rank % 2 else "p2p")
"""
UNBATCHED_PIPELINE = f"""{GPT}def one_by_one(batch):
    return [one.op(one.tensor, one.peer, one.group) for one in batch]
dist.batch_isend_irecv = one_by_one
train(pp=2)
"""
FAULTS = {
    "both send first": (
        BOTH_SEND_FIRST,
        r"Hang: a send .* at train.py:7, .*\n  On rank \d, .* a send .* train.py:7",
    ),
    "tags": (
        TAGS,
        r"rank 0 calls a send .* of 4 float32 at train.py:9, .* of 8 float32 at train.py:7",
    ),
    "crossed groups": (
        CROSSED_GROUPS,
        # Rank 1 conflicts with ranks 0 and 8, whichever comes first.
        r"(?s)orders(?=.*'a' group [^\n]* train.py:9)(?=.*Rank 1 [^\n]*'b' [^\n]* train.py:8)",
    ),
    "another dtype": (
        ANOTHER_DTYPE,
        r"'world' .* 4 float32 at train.py:6, .* 4 bfloat16 at train.py:6",
    ),
    "logs on one rank": (
        LOGS_ON_ONE_RANK,
        r"'dp_cp' group .* rank 384 began at train.py:15, .*\n  On rank 386, the program has",
    ),
    "types of CP": (
        CP_TYPES,
        r"(?s)a send .* 'cp' group .* train.py:12.*all_gather .* train.py:12",
    ),
    "unbatched pipeline": (UNBATCHED_PIPELINE, r"Hang: a send .* 'pp' group .* at train.py:14"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_among_512_ranks(name, tmp_path):
    fault, pattern = FAULTS[name]
    shown, report = dry_run(tmp_path, "--world", 512, script=PRELUDE + fault, status=1)
    assert re.search(pattern, report["problems"][0]), shown
    assert shown.strip().startswith("The dry run of ranks 0") and report["problems"][0] in shown


LOOP = """import torch.distributed.checkpoint as dcp
model = torch.nn.Linear(4, 4, device="cuda")
optimizer = torch.optim.SGD(model.parameters())
for step in range(1, 1000):
    model(ones()).sum().backward()
    optimizer.step()
    {}
"""


@pytest.mark.parametrize(
    "call",
    [
        "if rank == 0 and step == 2: dist.all_reduce(torch.no_grad()(model)(ones()))",
        "if rank == 0 or step == 1: (dist.irecv if rank else dist.isend)(ones(), 1 - rank)",
        "if rank == 0 and step == 2: dcp.save({}, checkpoint_id='c')",
    ],
    ids=["an evaluation", "a send", "a checkpoint"],
)
def test_a_lone_call_after_the_last_step_is_found(call, tmp_path):
    _, report = dry_run(tmp_path, "--world", 2, script=PRELUDE + LOOP.format(call), status=1)
    (problem,) = report["problems"]
    assert "rank 0 began at train.py:12" in problem and "the last step has ended" in problem


ONE_OPTIMIZER = """model = torch.nn.Linear(4, 4, device="cuda")
optimizer = torch.optim.SGD(model.parameters()) if rank else None
while True:
    loss = model(ones()).sum()
    dist.all_reduce(loss.detach())
    if loss.item() is not None and optimizer:
        loss.backward()
        optimizer.step()
"""


def test_a_rank_with_no_optimiser_does_not_hang_on_those_that_have_stopped(tmp_path):
    _, report = dry_run(tmp_path, "--world", 2, script=PRELUDE + ONE_OPTIMIZER)
    assert report["ranks"][0]["steps"] == 0 < report["ranks"][1]["steps"]


def test_a_wait_outside_torch_ends_and_is_named(tmp_path):
    script = f"{PRELUDE}while rank and not os.path.exists('ready'): time.sleep(0.1)\n"
    _, report = dry_run(tmp_path, "--world", 2, "--timeout", 2, script=script, status=1)
    assert "no rank has computed for 2 s.\n  rank 1: at train.py:6" in report["problems"][0]


# Torch 2.16 connects as it makes a group, and earlier ones at its first collective.
WITHOUT_NCCL = PRELUDE.replace('"nccl"', '"gloo"')
TOO_LARGE = """kept = []; assert torch.cuda.mem_get_info()[1] == 79 * 2**30
for _ in range(10):
    kept.append(torch.empty(10 * 2**30, dtype=torch.uint8, device="cuda"))
"""


def test_running_out_of_memory_gives_the_line_and_the_whole_shortfall(tmp_path):
    shown, report = dry_run(tmp_path, "--world", 1, script=WITHOUT_NCCL + TOO_LARGE, status=1)
    # Seven fit beside the context's 0.5 GiB.
    assert report["problems"] == [
        "Out of memory on rank 0 at train.py:8: torch needs 10.00 GiB, 1.50 GiB more than was free."
    ]
    assert "needs at least 100.50 GiB, which is 21.50 GiB more than the H100 has" in shown


FILLS_UP = """assert "A100" in torch.cuda.get_device_name() and torch.cuda.is_bf16_supported()
try:
    torch.empty(40 * 2**30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    torch.empty(39 * 2**30 + 2**28, dtype=torch.uint8, device="cuda")
dist.all_reduce(ones(), group=dist.new_group(backend="nccl"))
"""


def test_nccl_finds_no_room_beside_torchs_cache(tmp_path):
    flags = "--world", 1, "--gpu", "A100", "--memory", 40
    _, report = dry_run(tmp_path, *flags, script=WITHOUT_NCCL + FILLS_UP, status=1)
    assert "at train.py:11: NCCL, by the allowance for its buffers, needs" in report["problems"][0]
