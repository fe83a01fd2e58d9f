"""Fine-tunes a chat model on any layout, and exports it. It saves if pre-empted, and resumes.

    torchrun --standalone --nproc-per-node 3 examples/finetune.py \\
        HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl tuned --tp 3 --fp8

Each line is {"messages": [{"role": ..., "content": ...}, ...]}. The model learns the last message.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import fp8
import layers
import parallel_state as ps

IGNORED = -100


def encode(line: bytes, tokenizer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A chat's tokens and labels, as [1, sequence]."""
    chat = json.loads(line)
    *question, answer = messages = chat["messages"]
    options = {"tools": chat.get("tools"), "return_dict": False}
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, **options)
    tokens = tokenizer.apply_chat_template(messages, **options)
    # The answer starts where the two differ, since a prompt may end in tokens of its own.
    start = next(i for i, token in enumerate([*tokens, None]) if prompt[i : i + 1] != [token])
    if answer["role"] != "assistant" or start == len(tokens):
        raise ValueError("it does not end with an answer of the assistant's")
    return torch.tensor([tokens]), torch.tensor([[IGNORED] * start + tokens[start:]])


def read_chats(path: Path, tokenizer: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    chats = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            chats += [encode(line, tokenizer)] if line.strip() else []
        except Exception as error:  # a template may raise anything
            raise SystemExit(
                f"{path}:{number} is no UTF-8 chat for this model: {error!r}"
            ) from None
    return chats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("chats", type=Path, help="a JSON Lines file")
    parser.add_argument("output", type=Path, help="the folder for the model and its checkpoints")
    for name, value in {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "steps": 20, "batch": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=value, help=f"default: {value}")
    parser.add_argument("--lr", type=float, default=1e-4, help="default: 1e-4")
    for name in ("sp", "fsdp", "fp8"):
        parser.add_argument(f"--{name}", action="store_true")
    args = parser.parse_args()
    if not (chats := read_chats(args.chats, AutoTokenizer.from_pretrained(args.model))):
        parser.error(f"{args.chats} has no chat")

    launch = ps.init_distributed()
    ps.initialize_model_parallel(
        args.tp, args.pp, context_parallel_size=args.cp, expert_model_parallel_size=args.ep
    )
    model = layers.from_pretrained(args.model, dtype=torch.float32, sequence_parallel=args.sp)
    model = layers.data_parallel(model.train(), fsdp=args.fsdp)
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoints = layers.Checkpoints(args.output / "checkpoints", keep=1)
    if (latest := checkpoints.load_latest(model, optimizer)) and latest.extra != args.model:
        parser.error(f"{args.output} holds a run of {latest.extra}; choose another folder")
    optimizer.param_groups[0]["lr"] = args.lr  # after the load, which restores the old one
    done = latest.step if latest else 0
    batches = ps.GlobalBatchSampler(len(chats), args.batch, first_step=done)
    share = args.batch // ps.get_data_parallel_world_size()
    pipeline = layers.Pipeline(model, lambda output, _: output.loss, microbatches=share)

    ps.stop_requested()  # so that a signal in the first step is heard too
    for step, batch in zip(range(done + 1, args.steps + 1), batches, strict=False):
        inputs, labels = ([chats[i][n].to(launch.device) for i in batch] for n in (0, 1))
        count = (torch.cat(labels, 1) != IGNORED).sum()
        torch.distributed.all_reduce(count, group=ps.get_data_parallel_group())
        kwargs = [{"labels": one, "num_items_in_batch": count} for one in labels]
        with fp8.autocast(enabled=args.fp8, recipe=fp8.Float8CurrentScaling()):
            loss = pipeline.step(inputs, [None] * share, kwargs=kwargs, step=step)
        layers.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if launch.rank == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)
        if ps.stop_requested():
            checkpoints.save(step, model, optimizer, extra=args.model)
            raise SystemExit(143)
        if step % 100 == 0 or step == args.steps:
            checkpoints.save(step, model, optimizer, extra=args.model)
    layers.save_pretrained(model, args.output)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
