"""Bringing a model's tokenizer and chat template along with its export.

An export may go into a folder that has a tokenizer already. The user's own must stay, as it may
have more tokens. One that an earlier export has copied must go, as it may be another model's. So
an export records the digests of the files that it copies.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from parallel_state._log import logger

from .transformers_private import TEMPLATE_FILES, TOKENIZER_FILES

_RECORD_NAME = ".copied_files.json"


def stage_tokenizer(source: Path | None, folder: Path, staged: Path) -> set[str]:
    """Copy what `folder` needs from `source` into `staged`, and return the files to delete."""
    if source is None or not source.is_dir():
        if source is not None:
            logger.warning("%s is gone, so the export gets no tokenizer from it.", source)
        return set()
    record = folder / _RECORD_NAME
    copied = json.loads(record.read_text()) if record.exists() else {}
    wanted, present = _digests(source, TOKENIZER_FILES), _digests(folder, TOKENIZER_FILES)
    users = {name for name, digest in present.items() if digest != copied.get(name)}
    differing = {name for name in users if present[name] != wanted.get(name)}
    if differing:
        logger.warning("%s keeps its own %s.", folder, ", ".join(sorted(differing)))
    if differing - _digests(folder, TEMPLATE_FILES).keys():  # two tokenizers must not be mixed
        return set()

    ours = {name: digest for name, digest in wanted.items() if name not in users}
    for name in ours:
        (staged / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, staged / name)
    if ours or copied:
        (staged / _RECORD_NAME).write_text(json.dumps(ours, indent=2, sort_keys=True))
    return present.keys() - users - ours.keys()


def _digests(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
    }
