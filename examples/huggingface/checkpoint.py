"""Reading this rank's shards, and nothing else, from a Hugging Face checkpoint."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import nn

import parallel_state as ps

EXPERT = "{expert}"  # in a key, it stands for each expert's number


@dataclass(frozen=True)
class Source:
    """Where a parameter is stored: in tensors of one shape, joined along the first dimension."""

    keys: tuple[str, ...]
    transposed: bool = False


def locate(model: str | Path) -> Path:
    """`model` if it is a folder, and otherwise the download of that name from the Hub."""
    if Path(model).is_dir():
        return Path(model)
    return Path(
        snapshot_download(
            str(model), allow_patterns=["config.json", "tokenizer.json", "model*.safetensors"]
        )
    )


class Checkpoint:
    """A folder with config.json and safetensors files.

    The files are mapped, so only what is sliced is read.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = sorted(folder.glob("model*.safetensors"))
        if not paths or not (folder / "config.json").is_file():
            raise ps.ArgumentError(
                f"{folder} does not hold both config.json and model*.safetensors. "
                "Pass a folder that transformers' save_pretrained() wrote."
            )
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_text())
        self._tensors: dict[str, Any] = {}
        for path in paths:
            file = safe_open(path, "pt")
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                # Whether keys have a prefix depends on the class that saved them.
                name = key.removeprefix("transformer.").removeprefix("model.")
                self._tensors[name] = file.get_slice(key)

    @torch.no_grad()
    def fill(self, model: nn.Module, source_of: Callable[[str], Source]) -> None:
        """Give every parameter its shard. `source_of` takes a parameter's path in `model`."""
        for path, parameter in model.named_parameters():
            owner, _, name = path.rpartition(".")
            whole = ps.ShardSpec.box(parameter.shape, [0] * parameter.dim(), parameter.shape)
            spec = getattr(model.get_submodule(owner), "shard_specs", {}).get(name, whole)
            source = source_of(path)
            parameter.zero_()  # what lies in no piece is padding
            for piece in spec.pieces:
                held = parameter[piece.in_local]
                if EXPERT not in source.keys[0]:
                    held.copy_(self._read(source, spec.global_shape, piece.in_whole))
                    continue
                for expert, matrix in enumerate(held, start=piece.offsets[0]):
                    keys = tuple(key.format(expert=expert) for key in source.keys)
                    matrix.copy_(
                        self._read(Source(keys), spec.global_shape[1:], piece.in_whole[1:])
                    )

    def _read(self, source: Source, whole: tuple[int, ...], box: tuple[slice, ...]) -> torch.Tensor:
        """That `box` of a tensor of the shape `whole`."""
        shape = [whole[0] // len(source.keys), *whole[1:]]
        parts = [
            self._tensor(key, shape[::-1] if source.transposed else shape) for key in source.keys
        ]
        part, first = divmod(box[0].start, shape[0])  # no box spans two parts
        box = (slice(first, first + box[0].stop - box[0].start), *box[1:])
        return parts[part][box[::-1]].t() if source.transposed else parts[part][box]

    def _tensor(self, key: str, shape: list[int]) -> Any:
        tensor = self._tensors.get(key)
        if tensor is None or tensor.get_shape() != shape:
            found = "it is missing" if tensor is None else f"it has shape {tensor.get_shape()}"
            raise ps.ArgumentError(
                f"config.json calls for {key} of shape {shape}, but {found} in {self.folder}. "
                "Use the configuration that was saved with these weights."
            )
        return tensor
