"""The caller's `extra`, as fields of the manifest. What JSON cannot hold is stored as an object."""

import json
from collections import Counter
from typing import Any, TypedDict


class ExtraFields(TypedDict, total=False):
    extra: object
    typed_extra: object  # if present, it is read in place of `extra`


def encode_extra(extra: object) -> ExtraFields:
    """A copy of `extra` as JSON, or None. If it has a number as a key, it goes in "typed_extra".

    JSON would turn such keys, a scheduler's milestones for one, into strings.
    """
    try:
        text = json.dumps({"extra": extra})
    except TypeError:
        return {"extra": None}
    if not _is_plain(extra):
        text = json.dumps({"extra": None, "typed_extra": _typed(extra)})
    return json.loads(text)


def decode_extra(fields: ExtraFields) -> Any:
    return _untyped(fields["typed_extra"]) if "typed_extra" in fields else fields["extra"]


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    return not isinstance(value, list | tuple) or all(map(_is_plain, value))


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
