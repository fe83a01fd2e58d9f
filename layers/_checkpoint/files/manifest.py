"""The JSON file that says what a checkpoint holds. docs/checkpoint-format.md is its specification.

Checkpoints of every released version must load for ever. A change that an earlier reader would get
wrong needs a new `VERSION`, and a step in `_parse` that brings the older ones up to it.
"""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from parallel_state import ArgumentError
from parallel_state._errors import DamagedError

from ..catalog import SECTIONS, Catalog

NAME = "manifest.json"
DRAFT_NAME = f"{NAME}.new"  # in the folder of tensors, until the commit
FORMAT = "parallel-state checkpoint"
START = f'{{"format": "{FORMAT}"'.encode()  # of the text
VERSION = 1
FOLDER_NAME = re.compile(r"tensors-[0-9a-f]{16}")
FILE_NAME = re.compile(rf"({'|'.join(SECTIONS)})/\d+-\d+\.safetensors")
_CHECKSUM = re.compile(r"manifest crc32 [0-9a-f]{8}")


class TensorFile(NamedTuple):
    """The manifest's record of one safetensors file."""

    name: str  # within the manifest's folder of tensors
    size: int
    crc32: int

    @property
    def section(self) -> str:
        return self.name.partition("/")[0]


@dataclass
class Manifest:
    """The contents of `manifest.json`. The places of the catalog's boxes index `files`."""

    extra: Any  # the first rank's if it is JSON, and otherwise None
    folder: str
    files: list[TensorFile]
    catalog: Catalog

    def encode(self) -> bytes:
        """The file's text, with a line for each field, so that `head` shows the main ones."""
        fields: dict[str, object] = {
            "format": FORMAT,
            "version": VERSION,
            **_encode_extra(self.extra),
            "layout": self.catalog.layout,
            "folder": self.folder,
            "files": [file._asdict() for file in self.files],
            **self.catalog.to_json(),
        }
        fields["checksum"] = _checksum(fields)
        lines = (f'"{key}": {_compact(value)}' for key, value in fields.items())
        return ("{" + ",\n".join(lines) + "}\n").encode()


def read_manifest(path: Path) -> Manifest:
    """The manifest of the checkpoint in the folder `path`, or an error that names it."""
    file = path / NAME
    try:
        text = file.read_bytes()
    except OSError as error:
        fix = "Pass a folder in which a save has finished."
        if any(path.glob(f"step-*/{NAME}")):
            fix = "It holds one for each of several steps: use Checkpoints(folder).load_latest()."
        raise DamagedError(
            f"There is no checkpoint in {path}: {file} cannot be read ({error.strerror}). {fix}"
        ) from error
    if FORMAT.encode() not in text:
        raise DamagedError(
            f"{file} is not the manifest of a {FORMAT}. Pass a folder that save_checkpoint() wrote."
        )
    try:
        fields = json.loads(text)
        version = fields["version"]
        manifest = _parse(fields) if version == VERSION else None
        is_unchanged = _has_its_checksum(fields)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(file, f"is cut short or damaged ({type(error).__name__}: {error})") from error
    if manifest is None:
        raise (ArgumentError if is_unchanged else DamagedError)(
            f"{file} has format version {version!r}, but this release reads versions up to "
            f"{VERSION}. Upgrade parallel-state{'' if is_unchanged else ', unless it is damaged'}."
        )
    if not is_unchanged:
        raise damaged(
            file, "is damaged: it does not match its checksum (after an edit, delete that field)"
        )
    return manifest


def damaged(file: Path, how: str) -> DamagedError:
    return DamagedError(f"{file} {how}. Restore that file from a copy, or load another checkpoint.")


def json_copy(extra: object) -> object:
    """A copy of `extra` as a manifest would give it back, or None if JSON cannot hold it."""
    try:
        json.dumps(extra)
    except TypeError:
        return None
    return _decode_extra(json.loads(json.dumps(_encode_extra(extra))))


def _parse(fields: dict[str, Any]) -> Manifest:
    files = [
        TensorFile(file["name"], int(file["size"]), int(file["crc32"])) for file in fields["files"]
    ]
    # Names of a fixed form cannot lead out of the checkpoint.
    are_ours = all(FILE_NAME.fullmatch(file.name) for file in files)
    if not (are_ours and FOLDER_NAME.fullmatch(fields["folder"])):
        raise ValueError("it names a file that no save writes")
    catalog = Catalog.from_json(fields)
    for section, named in catalog.tensors.items():
        own = {index for index, file in enumerate(files) if file.section == section}
        for name, stored in named.items():
            if any(box.place not in own for box in stored.boxes):
                raise ValueError(f"the boxes of {name} are not in its files")
    return Manifest(_decode_extra(fields), fields["folder"], files, catalog)


def _has_its_checksum(fields: dict[str, object]) -> bool:
    """Whether the manifest matches its checksum, or has none, as those of earlier releases."""
    others = {key: value for key, value in fields.items() if key != "checksum"}
    if "checksum" in fields:
        return fields["checksum"] == _checksum(others)
    del others["extra"]
    # The damage may be in the field's name.
    return not any(isinstance(value, str) and _CHECKSUM.match(value) for value in others.values())


def _checksum(fields: dict[str, object]) -> str:
    """The checksum of the values, and not of the text, which an editor or Git may lay out anew."""
    return f"manifest crc32 {zlib.crc32(_compact(fields).encode()):08x}"


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _encode_extra(extra: object) -> dict[str, object]:
    """The fields for `extra`. If it has a number as a key, it goes in "typed_extra".

    JSON would turn such keys, a scheduler's milestones for one, into strings.
    """
    if _has_string_keys(extra):
        return {"extra": extra}
    return {"extra": None, "typed_extra": _typed(extra)}


def _decode_extra(fields: dict[str, object]) -> object:
    return _untyped(fields["typed_extra"]) if "typed_extra" in fields else fields["extra"]


def _has_string_keys(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_string_keys(item) for key, item in value.items())
    return not isinstance(value, list | tuple) or all(map(_has_string_keys, value))


def _typed(value: object) -> object:
    if isinstance(value, dict):
        kind = "Counter" if isinstance(value, Counter) else "dict"
        return {kind: [[key, _typed(item)] for key, item in value.items()]}
    return list(map(_typed, value)) if isinstance(value, list | tuple) else value


def _untyped(value: object) -> object:
    if isinstance(value, dict):
        ((kind, pairs),) = value.items()
        return {"dict": dict, "Counter": Counter}[kind]({k: _untyped(v) for k, v in pairs})
    return list(map(_untyped, value)) if isinstance(value, list) else value
