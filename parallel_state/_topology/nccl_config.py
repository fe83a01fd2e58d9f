"""Megatron's file of NCCL options for each group, read as Megatron reads it and then checked."""

import os
import re
import reprlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from .._errors import ArgumentError
from .._validation import suggest

Tuning = dict[str, int | str]  # one group's NCCL options, by name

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
# Names that Megatron once had, with their successors. It skips them today, so applying them would
# tune a group that it leaves alone.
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
_MOST_ENTRIES = 2000  # that file has 162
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
_EXAMPLE = (
    "Write a group, such as 'dp:', and indent lines such as 'max_ctas: 8' under it by spaces."
)


class _Outline(NamedTuple):
    """What a YAML file shows and its loaded values do not."""

    lines: dict[tuple[str, ...], int]  # of each key, by the keys that lead to it
    templates: set[tuple[str, ...]]  # the entries that an alias refers to

    @contextmanager
    def at(self, *keys: object) -> Iterator[None]:
        """Begin an error in the block with the line of that key, or else of the one above it."""
        try:
            yield
        except ArgumentError as error:
            path = tuple(map(str, keys))
            line = self.lines.get(path) or self.lines.get(path[:-1], 1)
            raise ArgumentError(f"line {line}: {error}") from None


def read_config(path: str | os.PathLike[str]) -> dict[str, Tuning]:
    """The NCCL options that the file at `path` gives each group, checked."""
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
        return _check_groups(*_load(data))
    except ArgumentError as error:
        raise ArgumentError(f"{path}, {error}") from None


def no_such_group(name: str) -> str:
    """The message for an unknown group name, with the likeliest of Megatron's names."""
    meant = (_TRANSLATED | _RETIRED).get(name, name)
    return f"there is no group called {name!r}. {suggest(meant, GROUPS)}"


def check_tuning(group: str, given: Mapping[str, object]) -> Tuning:
    """One group's options, checked, and each in its one spelling: 8 for "8", "IB" for "ib"."""
    tuning = {key: _value(group, key, value) for key, value in given.items()}
    if "max_ctas" in tuning and int(tuning.get("min_ctas", 1)) > int(tuning["max_ctas"]):
        raise ArgumentError(
            f"{group} has min_ctas: {tuning['min_ctas']} above max_ctas: {tuning['max_ctas']}. "
            "Lower the first."
        )
    return tuning


def _value(group: str, key: str, value: object) -> int | str:
    is_nested = isinstance(value, list | dict)  # through aliases, too long to print
    text = "" if is_nested else str(value).strip().lower()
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
    raise ArgumentError(
        f"{group} has {key}: {reprlib.repr(value)}, which is not valid. Write {rule}."
    )


def _load(data: bytes) -> tuple[object, _Outline]:
    """The values of a YAML file, and its outline. An error begins with its line, if known."""
    import yaml  # not at the top: few jobs have such a file

    try:
        outline = _outline(data)
        return yaml.safe_load(data), outline
    except ArgumentError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if "\xa0".encode() in data:  # which no editor shows
            cause += ". The file has a no-break space, which YAML does not take for a space"
        raise ArgumentError(f"line {line}: this is not YAML: {cause}. {_EXAMPLE}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ArgumentError(
            f"line {line}: this is not YAML text: it has the character {error.character:#04x} "
            f"({error.reason}). Save the file as plain UTF-8."
        ) from None
    except Exception as error:  # deep nesting, a wrong tag, or a date that does not exist
        raise ArgumentError(f"somewhere: this is not YAML text: {error}. {_EXAMPLE}") from None


def _outline(data: bytes) -> _Outline:
    """Refuse what `safe_load` would not: a repeated key, and aliases that multiply without end."""
    import yaml

    outline = _Outline({}, set())
    first_paths: dict[object, tuple[str, ...]] = {}
    nodes: list[tuple[tuple[str, ...], object]] = [((), yaml.compose(data, yaml.SafeLoader))]
    # The list grows in the file's order, so an anchor comes before its aliases, which are expanded.
    for done, (path, node) in enumerate(nodes, 1):
        if len(nodes) > _MOST_ENTRIES:
            with outline.at(*path[:1]):
                raise ArgumentError(
                    f"with its aliases expanded the file has over {_MOST_ENTRIES} entries. Write "
                    "the options out, or nest fewer aliases."
                )
        if first_paths.setdefault(node, path) != path:
            outline.templates.add(first_paths[node])
        if isinstance(node, yaml.SequenceNode):
            nodes[done:done] = [((*path, str(i)), item) for i, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            own_lines: dict[str, int] = {}
            for key, _ in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise ArgumentError(f"line {line}: expected a name before ':'. {_EXAMPLE}")
                if key.value != "<<" and (earlier := own_lines.get(key.value)):
                    raise ArgumentError(
                        f"line {line}: {key.value!r} is given again, after line {earlier}. "
                        "Keep one."
                    )
                own_lines[key.value] = outline.lines[(*path, key.value)] = line
            nodes[done:done] = [((*path, key.value), value) for key, value in node.value]
    return outline


def _check_groups(loaded: object, outline: _Outline) -> dict[str, Tuning]:
    with outline.at():
        entries = _mapping(loaded)
    groups = {}
    for group, body in entries.items():
        with outline.at(group):
            if group in _KEYS:
                raise ArgumentError(
                    f"{group!r} is an option, and not a group. Indent it under a group."
                )
            if group in _RETIRED:
                warnings.warn(
                    f"The NCCL options of {group!r} have no effect, here or in Megatron, which has "
                    f"retired that name. Rename it to {_RETIRED[group]!r}, or remove it.",
                    RuntimeWarning,
                    stacklevel=3,
                )
                continue
            if group not in GROUPS and (group,) in outline.templates:  # which may have any name
                continue
            if group not in GROUPS:
                raise ArgumentError(no_such_group(group))
            options = _mapping(body)
        for key, value in options.items():
            with outline.at(group, key):
                _value(group, key, value)
        with outline.at(group):
            groups[group] = check_tuning(group, options)
    return groups


def _mapping(value: object) -> dict[str, object]:
    """`value` if it is a mapping. One whose entries are all commented out has loaded as None."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        found = "a list" if isinstance(value, list) else reprlib.repr(value)
        raise ArgumentError(f"expected 'name: value' lines, but found {found}. {_EXAMPLE}")
    return {str(key): item for key, item in value.items()}
