"""Trains a model of transformers' on random tokens, in the way that `plan --model` assumes.

That is with FSDP2, bf16 on fp32 masters, fused AdamW, and sequence parallelism under TP.
"""

import argparse
import os
import shutil
import tempfile
from typing import Any

import torch

import layers
import parallel_state as ps


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", help="a folder or a name on the Hub; in a dry run, also a config.json"
    )
    parser.add_argument("--seq-len", type=int, required=True, help="tokens in a sample")
    parser.add_argument("--batch", type=int, required=True, help="samples in a step, in all")
    for name in ("tp", "pp", "cp", "ep", "micro-batch"):
        parser.add_argument(f"--{name}", type=int, default=1, help="default: 1")
    parser.add_argument("--steps", type=int, default=10, help="default: 10")
    parser.add_argument("--recompute", action="store_true", help="keep only each layer's input")
    return parser.parse_args()


def load(name: str, *, sequence_parallel: bool) -> Any:
    """The model in bf16, since `data_parallel` widens only the layer that it is sharding."""
    with tempfile.TemporaryDirectory() as folder:
        if os.path.isfile(name):  # it has no weights, which is enough for a dry run
            shutil.copy(name, os.path.join(folder, "config.json"))
            name = folder
        return layers.from_pretrained(
            name, dtype=torch.bfloat16, sequence_parallel=sequence_parallel
        )


def main() -> None:
    args = parse_arguments()
    launch = ps.init_distributed()
    ps.initialize_model_parallel(
        args.tp, args.pp, context_parallel_size=args.cp, expert_model_parallel_size=args.ep
    )
    samples_at_once = ps.get_data_parallel_world_size() * args.micro_batch
    microbatches, left_over = divmod(args.batch, samples_at_once)
    if left_over:
        raise SystemExit(f"--batch must be a multiple of DP x --micro-batch, {samples_at_once}.")
    model = load(args.model, sequence_parallel=args.tp > 1)
    if args.recompute:
        model.gradient_checkpointing_enable()
    words = model.config.get_text_config().vocab_size
    model = layers.data_parallel(model.train(), param_dtype=torch.bfloat16)
    torch.cuda.empty_cache()  # it holds the blocks of the weights before they were sharded
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    pipeline = layers.Pipeline(model, lambda output, _: output.loss, microbatches=microbatches)
    meter = layers.StepMeter(model)
    data = torch.Generator().manual_seed(ps.get_data_parallel_rank())
    tokens = args.batch * args.seq_len

    for step in range(1, args.steps + 1):
        shape = microbatches, args.micro_batch, args.seq_len
        inputs = list(torch.randint(words, shape, generator=data).to(launch.device))
        kwargs = [{"labels": one, "num_items_in_batch": tokens} for one in inputs]
        with meter.step(tokens):
            pipeline.step(inputs, [None] * microbatches, kwargs=kwargs, step=step)
            layers.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    report = meter.report()
    if launch.rank == 0:
        print(report)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
