"""Megatron's file of NCCL options for each group. Needs no torch.

It is read from YAML's syntax tree, not from loaded values. That gives each error a line, shows a
key that is written twice, and lets `"8"`, `8.0` and `08` all mean 8.
"""

from __future__ import annotations

import codecs
import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._errors import ArgumentError
from .._validation import suggest

if TYPE_CHECKING:
    from yaml import Node

Tuning = dict[str, int | str]
_Entries = dict[str, tuple[Any, Any]]  # a mapping's key and value nodes, by name

# Every name that Megatron passes to `get_nccl_options`.
GROUPS = (
    "dp",
    "dp_cp",
    "intra_dp_cp",
    "tp",
    "cp",
    "hcp",
    "pp",
    "mp",
    "embd",
    "pos_embd",
    "tp_cp",
    "tp_dp",
    "tp_dp_cp",
    "ep",
    "ep_tp",
    "tp_ep_mp",
    "tp_ep_pp",
    "ep_dp",
    "intra_ep_dp",
    "inter_ep_dp",
    "intra_dist_opt_instance",
    # Since Megatron Core 0.19.
    "gtp_remat",
    "gtp_remat_dp",
    "gtp_remat_dp_cp",
    "expt_gtp_remat",
    "ep_gtp_remat_dp",
    "tp_ep_gtp_remat_pp",
)
# Names that older releases of Megatron read, with what those groups are called now. Megatron skips
# them today, so applying them would tune a group that it leaves alone.
_RETIRED = {
    "exp": "ep",
    "tp_exp": "tp_ep_mp",
    "mp_exp": "tp_ep_pp",
    "dp_modulo_exp": "ep_dp",
    "dp_modulo_exp_cp": "ep_dp",
    "inter_dp_cp": "inter_ep_dp",
}
# Our names for groups, where the closest spelling among Megatron's would be another group.
_TRANSLATED = {
    "edp": "ep_dp",
    "etp": "ep_tp",
    "etp_ep": "tp_ep_mp",
    "tp_pp": "mp",
    "amax": "tp_dp_cp",
}
_MOST_BYTES = 2**16  # a file with every option of every group has 3 KiB
_WIDEST_TAB = 16
_UNLIMITED = 2**31
_NUMBERS = {
    "cga_cluster_size": range(9),
    "min_ctas": range(1, _UNLIMITED),
    "max_ctas": range(1, _UNLIMITED),
}
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,10})(\.0*)?")  # such as 8, +8, 08 or 8.0
_WORDS: dict[str, dict[str, int | str]] = {
    "net_name": {"ib": "IB", "socket": "Socket"},
    "is_high_priority_stream": {
        **dict.fromkeys(("true", "yes", "on", "1"), True),
        **dict.fromkeys(("false", "no", "off", "0"), False),
    },
}
_KEYS = (*_NUMBERS, *_WORDS)
_EXAMPLE = "Write a group, such as 'dp:', and under it indented lines such as 'max_ctas: 8'."
# A no-break space and curly quotes become plain. Byte-order marks, zero-width spaces and DOS's
# end-of-file character go.
_TYPOGRAPHY = str.maketrans("\u00a0\u2018\u2019\u201c\u201d", " ''\"\"", "\ufeff\u200b\x1a")


def read_config(path: str | os.PathLike[str]) -> dict[str, Tuning]:
    """The options that the file gives each group, checked."""
    import yaml  # not at the top: few jobs have such a file

    try:
        with open(os.fspath(path), "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (OSError, TypeError) as error:
        raise ArgumentError(
            f"nccl_communicator_config_path={path!r} cannot be read: "
            f"{getattr(error, 'strerror', error)}. Name a YAML file that every host has."
        ) from None
    if len(data) > _MOST_BYTES:
        raise ArgumentError(
            f"{path} is too long for a file of NCCL options, which may have {_MOST_BYTES // 1024} "
            "KiB. Check nccl_communicator_config_path."
        )
    try:
        roots = yaml.compose_all(_decode(data), yaml.SafeLoader)
        documents = [root for root in roots if not _is_empty(root)]
        if len(documents) > 1:
            raise _at(
                documents[1], "a second YAML document starts here. Remove the '---' before it."
            )
        groups = _groups(documents[0]) if documents else {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ArgumentError(
            f"{path}, line {line}: this is not YAML: {error.problem}. {_EXAMPLE}"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ArgumentError(f"{path} is not YAML text in UTF-8 or UTF-16. {_EXAMPLE}") from None
    except ArgumentError as error:
        raise ArgumentError(f"{path}, {error}") from None
    for name in groups:
        if name in _RETIRED:
            warnings.warn(
                f"{path}: the options of {name!r} have no effect, here or in Megatron, which has "
                f"retired that name. Rename it to {_RETIRED[name]!r}, or remove it.",
                RuntimeWarning,
                stacklevel=2,
            )
    return {name: tuning for name, tuning in groups.items() if name in GROUPS}


def no_such_group(name: str) -> str:
    meant = _TRANSLATED.get(name) or _RETIRED.get(name, name)
    return f"there is no group called {name!r}. {suggest(meant, GROUPS)}"


def check_tuning(group: str, given: Mapping[str, Any]) -> Tuning:
    """One group's options, each in its one spelling."""
    tuning = {key: _value(group, key, value) for key, value in given.items()}
    if "max_ctas" in tuning and int(tuning.get("min_ctas", 1)) > int(tuning["max_ctas"]):
        raise ArgumentError(
            f"{group} has min_ctas: {tuning['min_ctas']} above max_ctas: {tuning['max_ctas']}. "
            "Lower the first."
        )
    return tuning


def _value(group: str, key: str, value: object) -> int | str:
    text = str(value).strip().lower()
    if key in _NUMBERS:
        allowed = _NUMBERS[key]
        found = _WHOLE_NUMBER.fullmatch(text)
        if found and int(found[1]) in allowed:
            return int(found[1])
        limit = "up" if allowed.stop == _UNLIMITED else f"to {allowed[-1]}"
        rule = f"a whole number from {allowed[0]} {limit}"
    elif key in _WORDS:
        if text in _WORDS[key]:
            return _WORDS[key][text]
        rule = " or ".join(dict.fromkeys(map(str, _WORDS[key].values())))
    else:
        raise ArgumentError(f"{group} has the unknown option {key!r}. {suggest(key, _KEYS)}")
    raise ArgumentError(f"{group} has {key}: {value!r}, which is not valid. Write {rule}.")


def _decode(data: bytes) -> str:
    """Undo what editors and word processors do: other encodings, tabs, curly quotes."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Every name and value is ASCII, so a byte of another encoding can only be in a comment, or an
    # error.
    text = data.decode("utf-16" if is_wide else "utf-8", "replace").translate(_TYPOGRAPHY)
    # Among lines with spaces, a tab is one level.
    indent = re.search(r"^ +(?=\w)", text, re.MULTILINE)
    return text.expandtabs(min(len(indent[0]), _WIDEST_TAB) if indent else 4)


def _groups(root: Node) -> dict[str, Tuning]:
    groups = {}
    entries = _entries(root)
    uses = Counter(id(body) for _, body in entries.values())
    bodies = {id(body): body for _, body in entries.values()}
    templates = {id(used) for body in bodies.values() for used in _reused(body)}
    for group, (label, body) in entries.items():
        if group in GROUPS or group in _RETIRED:
            groups[group] = _options(group, body)
        elif group in _KEYS:
            raise _at(label, f"{group!r} is an option, and not a group. Indent it under a group.")
        else:  # any name will do for an entry that defines an anchor, which others use
            is_used = id(body) in templates or uses[id(body)] > 1
            if not is_used or body.start_mark.line < label.start_mark.line:
                raise _at(label, no_such_group(group))
    return groups


def _options(group: str, body: Node) -> Tuning:
    given = {}
    for key, (label, value) in _entries(body).items():
        try:
            given[key] = _value(
                group, key, value.value if value.id == "scalar" else f"a {value.id}"
            )
        except ArgumentError as error:
            raise _at(label, str(error)) from None
    try:
        return check_tuning(group, given)
    except ArgumentError as error:
        raise _at(body, str(error)) from None


def _entries(node: Any) -> _Entries:
    """A mapping's entries, with what `<<` merges in.

    The first entry of a name wins, so a mapping adds nothing when it is merged in again. Skipping
    it keeps the work from multiplying with each level of templates.
    """
    entries: _Entries = {}
    seen = set()
    pending = [node]
    while pending:
        mapping = pending.pop()
        if id(mapping) in seen:
            continue
        seen.add(id(mapping))
        for name, entry in _own_entries(mapping).items():
            entries.setdefault(name, entry)
        templates = _reused(mapping)
        if node in templates:
            raise _at(node, "this entry merges itself in with '<<'. Remove that line.")
        pending += reversed(templates)
    return entries


def _own_entries(node: Any) -> _Entries:
    if _is_empty(node):
        return {}
    if node.id != "mapping":
        found = repr(node.value[:40]) if node.id == "scalar" else "a list"
        raise _at(node, f"expected 'name: value' lines, but found {found}. {_EXAMPLE}")
    entries: _Entries = {}
    for label, value in node.value:
        # Printing one that is made of nested aliases would never end.
        if label.id != "scalar":
            raise _at(label, f"expected a name before ':', but found a {label.id}. {_EXAMPLE}")
        name = label.value.strip()
        if name in entries:
            line = entries[name][0].start_mark.line + 1
            raise _at(label, f"{name!r} is given again, after line {line}. Keep one.")
        if name != "<<":
            entries[name] = label, value
    return entries


def _reused(node: Any) -> list[Node]:
    """The mappings that `<<` merges into `node`."""
    if node.id != "mapping":
        return []
    templates: list[Node] = []
    for label, value in node.value:
        if label.value == "<<":
            templates += value.value if value.id == "sequence" else [value]
    return templates


def _is_empty(node: Node) -> bool:
    return node.tag.endswith(":null")


def _at(node: Node, message: str) -> ArgumentError:
    return ArgumentError(f"line {node.start_mark.line + 1}: {message}")
