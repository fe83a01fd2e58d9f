"""A model's perplexity in fp32 and under each FP8 recipe. All ranks form one tensor-parallel group.

torchrun --standalone --nproc-per-node 3 -m examples.huggingface.perplexity \\
    HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

import fp8
import layers
import parallel_state as ps

RECIPES = {
    "delayed": fp8.DelayedScaling(),
    "current": fp8.Float8CurrentScaling(),
    "block": fp8.Float8BlockScaling(),
    "mxfp8": fp8.MXFP8BlockScaling(),
}
# For the families that have no `tp_plan` of their own.
PLANS = {"gpt2": {"h.*.mlp.c_fc": "colwise", "h.*.mlp.c_proj": "rowwise"}}
# Two chapters of the language reference, which ships with Python: one to measure on, and one to
# calibrate on.
TEXT = " ".join(topics["execmodel"].split())
CALIBRATION_TEXT = " ".join(topics["objects"].split())


def load(name_or_folder: str) -> PreTrainedModel:
    plan = PLANS.get(AutoConfig.from_pretrained(name_or_folder).model_type)
    return layers.from_pretrained(name_or_folder, dtype=torch.float32, plan=plan)


def windows(name_or_folder: str, text: str, length: int, most: int) -> list[torch.Tensor]:
    """Up to `most` runs of tokens, each [1, length + 1]: the inputs, and the last one's target."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name_or_folder).encode(text, verbose=False))
    if not 0 < length < len(tokens) or most < 1:
        raise ps.ArgumentError(
            f"Cannot take {most} windows of {length} tokens from a text of {len(tokens)}. "
            f"Ask for at least one, of 1 to {len(tokens) - 1} tokens."
        )
    return list(tokens.unfold(0, length + 1, length)[:most, None])


@torch.no_grad()
def perplexity(model: PreTrainedModel, text: list[torch.Tensor]) -> float:
    losses = []
    for window in text:
        inputs, targets = window[:, :-1].to(model.device), window[:, 1:].to(model.device)
        losses.append(model(inputs, labels=inputs, shift_labels=targets, use_cache=False).loss)
    return torch.stack(losses).mean().exp().item()


def perplexities(
    model: PreTrainedModel, text: list[torch.Tensor], calibration: list[torch.Tensor]
) -> Iterator[tuple[str, float]]:
    yield "fp32", perplexity(model, text)
    # Delayed scaling casts with the scales of earlier passes, and a model that was just loaded has
    # had none.
    with fp8.autocast(enabled=False, calibrating=True, recipe=RECIPES["delayed"]):
        perplexity(model, calibration)
    for name, recipe in RECIPES.items():
        with fp8.autocast(recipe=recipe):
            value = perplexity(model, text)
        yield name, value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument(
        "--length", type=int, default=256, help="tokens in a window (default: %(default)s)"
    )
    parser.add_argument(
        "--windows", type=int, default=8, help="the most windows to use (default: %(default)s)"
    )
    arguments = parser.parse_args()

    ps.init_distributed()
    context = ps.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    text = windows(arguments.model, TEXT, arguments.length, arguments.windows)
    calibration = windows(arguments.model, CALIBRATION_TEXT, arguments.length, arguments.windows)
    model = load(arguments.model)
    if context.rank == 0:
        print(
            f"{arguments.model} at TP {context.layout.tp}, on {len(text) * arguments.length} tokens"
        )
    for name, value in perplexities(model, text, calibration):
        if context.rank == 0:
            print(f"{name:8}{value:8.2f}", flush=True)
    ps.destroy_model_parallel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
