"""`PretrainedFolder`: the files of a model, in a local folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from parallel_state import ArgumentError

from .extra import import_extra

WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*")
TOKENIZER_FILES = (
    *TEMPLATE_FILES,
    "tokenizer*",
    "tokenization_*.py",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "*processor_config.json",
)
_HUB_DEFAULTS = {"revision": None, "token": None, "cache_dir": None, "local_files_only": False}


class PretrainedFolder:
    """Finds a model's files as transformers does, and downloads those of a name on the Hub.

    All ranks may download at once, since the Hub's cache locks each file.

    Attributes:
        path: Where the files are on this host.
        revision: For a name on the Hub, the commit that all files come from.
        overrides: The `options` that are not about finding files.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self._hub = import_extra("transformers.utils.hub")
        self.name = os.fspath(name_or_folder)
        is_path = not isinstance(name_or_folder, str) or self.name.startswith(("/", ".", "~"))
        if is_path and not os.path.isdir(self.name):
            raise ArgumentError(
                f"{self.name} is not a folder. Pass one that holds config.json, or a model's name "
                "on the Hugging Face Hub."
            )
        self.overrides = dict(options)
        self._subfolder = self.overrides.pop("subfolder", None) or ""
        self._access = {key: self.overrides.pop(key, value) for key, value in _HUB_DEFAULTS.items()}
        self.revision = self._hub.resolve_revision(self.name, **self._access)
        self._access["revision"] = self.revision

        config = self._find("config.json")
        if self._find(ADAPTER_CONFIG_NAME):
            raise ArgumentError(
                f"{self.name} holds a peft adapter, which from_pretrained() cannot load. Load it "
                "with peft, and pass that model to parallelize()."
            )
        if config is None:
            raise ArgumentError(
                f"{self.name} has no config.json. Pass a folder that save_pretrained() wrote."
            )
        self.path = config.parent.absolute()
        refuse_distributed_checkpoint(self.path, "Load it with transformers, and save it whole.")

    def weight_files(self, name: str | None) -> list[Path]:
        """The safetensors files that count. `name` is that of the file or index, if it is known."""
        if name is not None and (".." in Path(name).parts or Path(name).is_absolute()):
            raise ArgumentError(
                f"config.json names the weights {name!r}, outside {self.name}. Move them into it."
            )
        names = [name] if name else [WEIGHTS_NAME, INDEX_NAME]
        first = next(filter(None, map(self._find, names)), None)
        if first is None:
            raise ArgumentError(
                f"{self.name} has no {' or '.join(names)}, and only safetensors files can be read "
                "in slices. To convert pytorch_model.bin, load it once with transformers, and call "
                "that model's save_pretrained()."
            )
        if first.suffix != ".json":
            return [first]
        files, _ = self._hub.get_checkpoint_shard_files(
            self.name, str(first), subfolder=self._subfolder, **self._access
        )
        return list(map(Path, files))

    def generation_config(self) -> Any:
        """The stored generation settings, which older models keep in config.json."""
        config_class = import_extra("transformers").GenerationConfig
        if self._find("generation_config.json"):
            return config_class.from_pretrained(self.path)
        return config_class.from_pretrained(self.path, "config.json", _from_model_config=True)

    def download_tokenizer(self) -> None:
        """Bring the tokenizer's files into `path`, so that an export needs no network."""
        if not os.path.isdir(self.name):
            hub = import_extra("huggingface_hub")
            patterns = [os.path.join(self._subfolder, one) for one in TOKENIZER_FILES]
            with suppress(hub.errors.LocalEntryNotFoundError):  # offline: the cache is all there is
                hub.snapshot_download(self.name, allow_patterns=patterns, **self._access)

    def _find(self, file: str) -> Path | None:
        if os.path.isdir(self.name):
            path = Path(self.name, self._subfolder, file)
            return path if path.is_file() else None
        found = self._hub.cached_file(
            self.name,
            file,
            subfolder=self._subfolder,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=file == "config.json",
            **self._access,
        )
        return found and Path(found)


def refuse_distributed_checkpoint(folder: Path, fix: str) -> None:
    """Transformers reads the files of its `distributed_checkpoint=True` in place of any others."""
    if import_extra("transformers.distributed.checkpoint").is_sharded_checkpoint(folder):
        raise ArgumentError(f"{folder} holds a distributed checkpoint of transformers'. {fix}")


def local_folder_of(name: str) -> Path | None:
    """The folder `name`, or that model's folder in the Hub's cache. It uses no network."""
    if os.path.isdir(name):
        return Path(name)
    with suppress(ValueError):  # it is no name of the Hub's
        config = import_extra("huggingface_hub").try_to_load_from_cache(name, "config.json")
        if isinstance(config, str):
            return Path(config).parent
    return None


def files_in_index(index: Path) -> set[str]:
    """The names of the weight files that an index lists. There are none if it cannot be read."""
    try:
        return set(json.loads(index.read_text())["weight_map"].values())
    except (OSError, ValueError, KeyError):
        return set()
