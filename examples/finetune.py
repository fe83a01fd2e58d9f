"""Fine-tunes a chat model on any layout, and exports it for transformers.

    torchrun --standalone --nproc-per-node 3 examples/finetune.py \\
        HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl tuned --tp 3 --fp8

Each line of the data is {"messages": [{"role": ..., "content": ...}, ...]}, and the model learns
the last message. Run it again with more --steps, on any layout, and it resumes.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoTokenizer

import fp8
import layers
import parallel_state as ps

IGNORED = -100


def read_chats(path: Path, model_name: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each chat's tokens and labels, as [1, sequence]."""
    encode = AutoTokenizer.from_pretrained(model_name).apply_chat_template
    chats = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            *question, answer = json.loads(line)["messages"]
            prompt = encode(question, add_generation_prompt=True, return_dict=False)
            tokens = torch.tensor([encode([*question, answer], return_dict=False)])
        except (ValueError, LookupError, TypeError) as error:
            raise SystemExit(f'{path}:{number} is not {{"messages": [...]}}: {error!r}') from error
        labels = tokens.clone()
        labels[:, : len(prompt)] = IGNORED
        chats.append((tokens, labels))
    if not chats:
        raise SystemExit(f"{path} is empty. Write one chat on each line.")
    return chats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("chats", type=Path, help="a JSON Lines file")
    parser.add_argument("output", type=Path, help="the folder for the model and its checkpoints")
    for name, default in {"tp": 1, "cp": 1, "pp": 1, "ep": 1, "steps": 20, "batch": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--lr", type=float, default=1e-4, help="default: 1e-4")
    for name in ("sp", "fsdp", "fp8"):
        parser.add_argument(f"--{name}", action="store_true")
    args = parser.parse_args()

    launch = ps.init_distributed()
    ps.initialize_model_parallel(
        args.tp, args.pp, context_parallel_size=args.cp, expert_model_parallel_size=args.ep
    )
    ps.manual_seed(0)
    share, left_over = divmod(args.batch, ps.get_data_parallel_world_size())
    if left_over:
        parser.error(f"--batch {args.batch} must be a multiple of the data-parallel size")
    own = slice(share * ps.get_data_parallel_rank(), share * (ps.get_data_parallel_rank() + 1))
    chats = read_chats(args.chats, args.model)

    model = layers.from_pretrained(args.model, dtype=torch.float32, sequence_parallel=args.sp)
    model = layers.data_parallel(model.train(), fsdp=args.fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    pipeline = layers.Pipeline(model, lambda output, _: output.loss, microbatches=share)
    checkpoints = layers.Checkpoints(args.output / "checkpoints", keep=1)
    latest = checkpoints.load_latest(model, optimizer)

    for step in range(latest.step + 1 if latest else 1, args.steps + 1):
        batch = [chats[((step - 1) * args.batch + i) % len(chats)] for i in range(args.batch)]
        count = sum(int((labels != IGNORED).sum()) for _, labels in batch)  # on all replicas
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
            checkpoints.save(step, model, optimizer)
    layers.save_pretrained(model, args.output)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
