"""No example and no layout of ours draws a report, nor does what a script does beside training."""

import pytest

from tests.architecture.sources import ROOT
from tests.cli.commands import TINY
from tests.dry_run.command import PRELUDE, USERS, dry_run, on_the_null_gpu

pytestmark = on_the_null_gpu

LAYOUTS = {
    "--world 32": "--tp 2 --pp 2 --cp 2 --fp8 delayed --fsdp --save run --save-every 1",
    "--world 16": "--tp 4 --pp 2 --vpp 2 --layers 4 --sequence-parallel --optimizer muon",
    "--world 32 --gpu h200": "--tp 2 --experts 8 --ep 4 --balance bias --fsdp --seq-len 256",
    "--world 64": "--cp 4 --cp-comm a2a+p2p --recompute --fp8 block --hidden 256 --seq-len 256",
    "--world 16 --gpu b200": "--tp 2 --fp8 mxfp8 --hidden 256 --seq-len 256 --dropout 0.1",
    "--world 16 --gpu a100": "--experts 8 --ep 4 --etp 2 --fp8 current --eval-every 1",
}


@pytest.mark.parametrize("job", LAYOUTS)
def test_a_layout_of_train(job, tmp_path):
    train = "-m", "parallel_state_cli", "train", *TINY, "--batch", 32, *LAYOUTS[job].split()
    shown, report = dry_run(tmp_path, *job.split(), *train)
    assert {rank["steps"] for rank in report["ranks"]} == {2} and "not seen" not in shown


@pytest.mark.parametrize(
    ("world", "command"),
    [
        (2, "change_layout.py"),
        (2, "train_and_generate.py"),
        (16, "qwen3_moe.py saves --tp 2 --cp 2 --pp 2 --ep 2"),
    ],
)
def test_an_example(world, command, tmp_path):
    script, *flags = command.split()
    arguments = "--world", world, "--steps", 10 if world == 2 else 5, ROOT / "examples" / script
    assert not dry_run(tmp_path, *arguments, *flags)[1]["problems"]


@pytest.mark.parametrize(
    ("world", "command"),
    [
        (16, "finetune.py model chats.jsonl tuned --tp 2 --pp 2 --sp --fsdp --batch 8 --steps 2"),
        (2, "huggingface/perplexity.py model --length 8 --windows 1"),
    ],
)
def test_an_example_whose_model_has_no_weights(world, command, tmp_path):
    from tests.convert.test_finetune import LINES, save_chat_model

    save_chat_model(tmp_path / "model")
    (tmp_path / "chats.jsonl").write_text("\n".join(LINES), "utf-8")
    (tmp_path / "model/model.safetensors").unlink()
    script, *flags = command.split()
    assert not dry_run(tmp_path, "--world", world, ROOT / "examples" / script, *flags)[1][
        "problems"
    ]


SAVES = """import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
weights = torch.empty(2**29, device="cuda")
if rank == 0:
    torch.save({"guessed": weights, "real": torch.arange(2**20)}, "own.pt")
    assert os.stat("own.pt").st_blocks * 512 < 2**24
    assert torch.load("own.pt", "cpu", mmap=True)["real"][-1] == 2**20 - 1
model = fully_shard(torch.nn.Linear(4096, 4096, device="cuda"))
dcp.save(model.state_dict(), checkpoint_id="shards.partial")
gathered = [None] * world if rank == 0 else None
dist.gather_object("saved", gathered)
if rank == 0:
    assert gathered == ["saved"] * world
    os.rename("shards.partial", "shards")
dist.all_gather([ones(other) for other in range(world)], ones(rank))  # made of broadcasts
names = [rank]
dist.broadcast_object_list(names, src=world - 1)
assert names == [world - 1]
assert os.environ["WANDB_MODE"] == "disabled" and "MLFLOW_TRACKING_URI" not in os.environ
"""


def test_a_scripts_own_checkpoints_take_no_room_and_its_trackers_are_off(tmp_path):
    env = {**USERS, "WANDB_MODE": "online", "MLFLOW_TRACKING_URI": "sqlite:///runs.db"}
    _, report = dry_run(tmp_path, "--world", 64, script=PRELUDE + SAVES, env=env)
    assert not report["problems"] and report["ran"] == [0, 63]


BATCHED_BROADCASTS = """values = [torch.full([1], rank, device="cuda") for _ in range(2)]
with dist._coalescing_manager(device=values[0].device):
    dist.broadcast(values[0], src=0)
    dist.broadcast(values[1], src=37)
assert [value.item() for value in values] == [0, 37]
"""


def test_a_root_runs_whose_broadcast_is_batched_with_another_ranks(tmp_path):
    _, report = dry_run(tmp_path, "--world", 64, script=PRELUDE + BATCHED_BROADCASTS)
    assert not report["problems"] and report["ran"] == [0, 37]


COMPILED_STEP = """model = torch.nn.Linear(2048, 2048, device="cuda")
optimizer = torch.optim.SGD(model.parameters())
loss_of = torch.compile(lambda x: model(x).sum(), backend="aot_eager")
while True:
    loss_of(ones((8, 2048))).backward()
    optimizer.step()
    print("graphs", torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


def test_a_compiled_function_that_calls_a_module_is_compiled_once(tmp_path):
    shown, _ = dry_run(tmp_path, "--world", 1, script=PRELUDE + COMPILED_STEP)
    assert shown.startswith("graphs 1\ngraphs 1\n\n")
