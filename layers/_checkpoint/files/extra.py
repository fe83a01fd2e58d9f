"""The caller's `extra`, as fields of the manifest. If they cannot hold it, it is an object too."""

import json
from collections import Counter
from typing import Any


def encode_extra(extra: Any) -> dict[str, Any]:
    """A copy of it as JSON, or None. What has a number as a key goes in "typed_extra".

    An earlier release then finds None, and not a scheduler's milestones as strings.
    """
    try:
        text = json.dumps({"extra": extra})
    except TypeError:
        return {"extra": None}
    if not _is_plain(extra):
        text = json.dumps({"extra": None, "typed_extra": _typed(extra)})
    return json.loads(text)


def decode_extra(fields: dict[str, Any]) -> Any:
    return _untyped(fields["typed_extra"]) if "typed_extra" in fields else fields["extra"]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    return not isinstance(value, list | tuple) or all(map(_is_plain, value))


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        kind = "Counter" if isinstance(value, Counter) else "dict"
        return {kind: [[key, _typed(item)] for key, item in value.items()]}
    return list(map(_typed, value)) if isinstance(value, list | tuple) else value


def _untyped(value: Any) -> Any:
    if isinstance(value, dict):
        ((kind, pairs),) = value.items()
        return {"dict": dict, "Counter": Counter}[kind]({k: _untyped(v) for k, v in pairs})
    return list(map(_untyped, value)) if isinstance(value, list) else value
