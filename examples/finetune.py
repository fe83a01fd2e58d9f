"""Fine-tunes a chat model on any layout, and exports it. If it is run again, it resumes.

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
    chats = read_chats(args.chats, AutoTokenizer.from_pretrained(args.model))

    launch = ps.init_distributed()
    ps.initialize_model_parallel(
        args.tp, args.pp, context_parallel_size=args.cp, expert_model_parallel_size=args.ep
    )
    share, left_over = divmod(args.batch, ps.get_data_parallel_world_size())
    if left_over or not chats:
        parser.error("it needs a chat, and a --batch that is a multiple of the data-parallel size")
    own = slice(share * ps.get_data_parallel_rank(), share * (ps.get_data_parallel_rank() + 1))
    model = layers.from_pretrained(args.model, dtype=torch.float32, sequence_parallel=args.sp)
    model = layers.data_parallel(model.train(), fsdp=args.fsdp)
    optimizer = torch.optim.AdamW(model.parameters())
    pipeline = layers.Pipeline(model, lambda output, _: output.loss, microbatches=share)
    checkpoints = layers.Checkpoints(args.output / "checkpoints", keep=1)
    if (latest := checkpoints.load_latest(model, optimizer)) and latest.extra != args.model:
        parser.error(f"{args.output} holds a run of {latest.extra}; choose another folder")
    optimizer.param_groups[0]["lr"] = args.lr  # after the load, which restores the old one

    for step in range(latest.step + 1 if latest else 1, args.steps + 1):
        batch = [chats[((step - 1) * args.batch + i) % len(chats)] for i in range(args.batch)]
        count = sum(int((labels != IGNORED).sum()) for _, labels in batch)  # of all replicas
        inputs = [tokens.to(launch.device) for tokens, _ in batch[own]]
        kwargs = [{"labels": labels, "num_items_in_batch": count} for _, labels in batch[own]]
        with fp8.autocast(enabled=args.fp8, recipe=fp8.Float8CurrentScaling()):
            loss = pipeline.step(inputs, [None] * share, kwargs=kwargs, step=step)
        layers.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if launch.rank == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)
        if step % 100 == 0 or step == args.steps:
            checkpoints.save(step, model, optimizer, extra=args.model)
    layers.save_pretrained(model, args.output)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
