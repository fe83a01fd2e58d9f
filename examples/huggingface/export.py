"""Writing a model as a folder that transformers' `from_pretrained` loads."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import layers
import parallel_state as ps

from .checkpoint import EXPERT, Source
from .models import Decoder


def export(model: Decoder, original: Path, folder: Path) -> None:
    """Every rank calls it, and holds the whole model on its CPU meanwhile.

    Args:
        original: The folder that the model was loaded from, for its configuration and tokenizer.
        folder: A new one.
    """
    if folder.exists() and any(folder.iterdir()):
        raise ps.ArgumentError(f"{folder} is not empty. Export into a new folder.")
    whole = layers.full_state_dict(model)
    if not dist.is_initialized() or dist.get_rank() == 0:
        tensors = {
            key if key.startswith("lm_head") else f"{model.body_prefix}.{key}": part.clone()
            for path, _ in model.named_parameters()
            for key, part in _stored_parts(model.source_of(path), whole[path])
        }
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        for file in original.glob("tokenizer*.json"):
            shutil.copyfile(file, folder / file.name)
        config = json.loads((original / "config.json").read_text())
        config.pop("torch_dtype", None)  # its name before transformers 5
        config["dtype"] = str(model.embedding.weight.dtype).removeprefix("torch.")
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    if dist.is_initialized():
        dist.barrier()


def _stored_parts(source: Source, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """The reverse of `Checkpoint.fill`."""
    matrices = tensor if EXPERT in source.keys[0] else [tensor]
    for expert, matrix in enumerate(matrices):
        for key, part in zip(source.keys, matrix.chunk(len(source.keys)), strict=True):
            yield key.format(expert=expert), part.t().contiguous() if source.transposed else part
