"""The caller's `extra`, as fields of the manifest."""

import json
from collections import Counter
from typing import Any

from parallel_state import ArgumentError


def encode_extra(extra: Any) -> str:
    """The fields as text. What JSON would change, such as a number as a key, goes in "typed_extra".

    An earlier release then finds None, and not a scheduler's milestones as strings.
    """
    try:
        text = json.dumps({"extra": extra})
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"extra is not JSON: {error}. Pass numbers, strings, lists and dicts."
        ) from error
    return text if _is_plain(extra) else json.dumps({"extra": None, "typed_extra": _typed(extra)})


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
