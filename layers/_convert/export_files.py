"""`ExportWriter`: writes an export's files tensor by tensor, and puts them in place when whole.

The files are written in a hidden subfolder. They then move up in an order in which transformers
finds either all of the earlier weights or all of the new ones.
"""

import json
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch

from parallel_state import ArgumentError
from parallel_state._errors import StorageError

from .._checkpoint import (
    bytes_of,
    locked,
    require_access,
    safetensors_header,
    summarize,
    sync_to_disk,
)
from .export_tokenizer import stage_tokenizer
from .transformers_private import (
    ADAPTER_CONFIG_NAME,
    INDEX_NAME,
    WEIGHTS_NAME,
    ExportPlan,
    WeightConversion,
    files_in_index,
    refuse_distributed_checkpoint,
)

_STAGING_NAME = ".export.partial"
_SHARD_NAME = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors")

_Tensors = dict[str, torch.Tensor]


class ExportWriter:
    """The first rank's part in an export: `check`, `open`, `write` for each step, and `commit`."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._staged = folder / _STAGING_NAME / "files"
        self._steps: list[WeightConversion] = []
        self._places: dict[tuple[int, str], tuple[Path, int]] = {}  # by step and key: file, offset
        self._model_files: list[str] = []  # the weights, and last any index; none for an adapter
        self._stale: set[str] = set()  # the tokenizer's files of an earlier export

    def check(self, plan: ExportPlan) -> None:
        """Refuse a folder that cannot be written, or that would not load as this model."""
        try:
            require_access(self._folder)
        except OSError as error:
            reason = error.strerror or "it is not a folder"
            raise ArgumentError(
                f"The model cannot be saved in {self._folder}: {reason}. Choose another folder."
            ) from error
        if plan.adapters or not self._folder.exists():
            return
        refuse_distributed_checkpoint(self._folder, "Move it, or choose another folder.")
        source, left_out = plan.source
        if left_out and source and source.exists() and source.samefile(self._folder):
            raise ArgumentError(
                f"An export into {self._folder} would delete tensors there that the model did not "
                f"load: {summarize(list(left_out))}. Choose another folder."
            )
        if (self._folder / ADAPTER_CONFIG_NAME).exists():
            raise ArgumentError(
                f"{self._folder} holds a peft adapter, which transformers would add to the "
                "exported model. Move it, or choose another folder."
            )

    @contextmanager
    def open(
        self, plan: ExportPlan, state: _Tensors, timeout: timedelta
    ) -> Iterator[list[list[str]]]:
        """Write all but the tensors' bytes, and give the names that each step needs.

        Args:
            state: The model's whole tensors, on the meta device.
        """
        with self._reporting(), _staging(self._staged, timeout):
            plan.write_configs(self._staged)
            self._stale = stage_tokenizer(plan.source.folder, self._folder, self._staged)
            for subfolder, conversions in plan.adapters.items():
                file = self._staged / subfolder / "adapter_model.safetensors"
                self._start_file(file, self._add_steps(conversions, state))
            if not plan.adapters:
                self._start_model_files(self._add_steps(plan.conversions, state))
            yield [conversion.keys for conversion in self._steps]

    def write(self, step: int, whole: _Tensors) -> None:
        """Convert and write the tensors of one step. It empties `whole`, to free them early."""
        with self._reporting():
            for key, tensor in self._steps[step].run(whole.pop).items():
                path, offset = self._places[step, key]
                with path.open("r+b") as file:
                    file.seek(offset)
                    file.write(bytes_of(tensor).numpy().data)
            # One sync at the end could outlast the timeout of the ranks that wait.
            sync_to_disk(path)

    def commit(self) -> None:
        """Move the files into the folder, and delete the weights that they replace."""
        with self._reporting():
            files = [path for path in self._staged.rglob("*") if path.is_file()]
            for path in files:
                sync_to_disk(path)
            stale = self._earlier_weights() - set(self._model_files) if self._model_files else set()
            for name in self._model_files:
                (self._staged / name).replace(self._folder / name)
            if WEIGHTS_NAME in stale:  # transformers prefers it to an index
                sync_to_disk(self._folder)
                (self._folder / WEIGHTS_NAME).unlink()
            for path in filter(Path.exists, files):
                destination = self._folder / path.relative_to(self._staged)
                destination.parent.mkdir(exist_ok=True)
                path.replace(destination)
            sync_to_disk(self._folder)
            for name in stale | self._stale:
                (self._folder / name).unlink(missing_ok=True)

    def _add_steps(
        self, conversions: list[WeightConversion], state: _Tensors
    ) -> dict[tuple[int, str], torch.Tensor]:
        """Add a step for each conversion. Returns their results on meta, by step and key."""
        first = len(self._steps)
        self._steps += conversions
        return {
            (step, key): tensor
            for step, conversion in enumerate(conversions, start=first)
            for key, tensor in conversion.run(state.__getitem__).items()
        }

    def _start_model_files(self, tensors: dict[tuple[int, str], torch.Tensor]) -> None:
        shards: list[dict[tuple[int, str], torch.Tensor]] = [{}]
        size = 0
        for place, tensor in tensors.items():
            if shards[-1] and size + tensor.nbytes > self._most_bytes:
                shards.append({})
                size = 0
            shards[-1][place] = tensor
            size += tensor.nbytes
        self._model_files = self._shard_names(len(shards))
        weight_map: dict[str, str] = {}
        for name, shard in zip(self._model_files, shards, strict=True):
            self._start_file(self._staged / name, shard)
            weight_map |= {key: name for _, key in shard}
        if len(shards) > 1:
            metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
            index = {"metadata": metadata, "weight_map": weight_map}
            (self._staged / INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))
            self._model_files.append(INDEX_NAME)

    def _shard_names(self, count: int) -> list[str]:
        """Transformers' names. They get a random part if they would replace earlier shards."""
        if count == 1:
            return [WEIGHTS_NAME]
        endings = [f"{number + 1:05d}-of-{count:05d}.safetensors" for number in range(count)]
        is_taken = any((self._folder / f"model-{ending}").exists() for ending in endings)
        stem = f"model-{secrets.token_hex(4)}" if is_taken else "model"
        return [f"{stem}-{ending}" for ending in endings]

    def _start_file(self, path: Path, tensors: dict[tuple[int, str], torch.Tensor]) -> None:
        """Write a file's header, and note where each tensor goes."""
        places = sorted(tensors, key=lambda place: -tensors[place].itemsize)  # keeps all aligned
        by_key = {key: tensors[step, key] for step, key in places}
        offset = path.write_bytes(safetensors_header(by_key, {"format": "pt"}))
        for place in places:
            self._places[place] = path, offset
            offset += tensors[place].nbytes

    def _earlier_weights(self) -> set[str]:
        listed = {WEIGHTS_NAME, INDEX_NAME, *files_in_index(self._folder / INDEX_NAME)}
        names = (path.name for path in self._folder.iterdir())
        return {name for name in names if name in listed or _SHARD_NAME.fullmatch(name)}

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"The model could not be saved in {self._folder}: {error}. Free some space, or "
                "choose another folder."
            ) from error


@contextmanager
def _staging(files: Path, timeout: timedelta) -> Iterator[None]:
    """Make the empty folder `files`, in a parent that is locked against other jobs' exports."""
    while True:  # an export that ends meanwhile deletes the parent
        files.parent.mkdir(parents=True, exist_ok=True)
        with locked(files.parent, to_write=True, timeout=timeout) as is_there:
            if not is_there:
                continue
            try:
                shutil.rmtree(files, ignore_errors=True)  # what a killed export has left
                files.mkdir()
                yield
            finally:
                shutil.rmtree(files.parent, ignore_errors=True)
            return
