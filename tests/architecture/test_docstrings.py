"""`help()` is the first manual: every public function and class explains every argument."""

import enum
import inspect
import re

import fp8
import layers
import parallel_state as ps
from tests.test_public_names import LAYER_KEYWORDS, NEVER_CONSTRUCTED, OURS


def public_callables(path, value):
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from public_callables(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value):
        yield path, value
        owners = [base for base in value.__mro__ if base.__module__.startswith(OURS)]
        names = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
        for name in sorted(names):
            if inspect.isroutine(getattr(value, name)):
                yield f"{path}.{name}", getattr(value, name)
    elif callable(value):
        yield path, value


def arguments_of(value):
    if inspect.isclass(value) and issubclass(value, (Exception, enum.Enum, *NEVER_CONSTRUCTED)):
        return []
    names = inspect.signature(value).parameters
    return [name for name in names if name != "self" and not name.startswith("_")]


def explained_by(value):
    """The names that head an entry such as `a, b: ...`, or stand in backticks."""
    text = inspect.getdoc(value) or ""
    heads = re.findall(r"^ +((?:\w+,\s+)*\w+):", text, flags=re.MULTILINE)
    return {*re.findall(r"\w+", " ".join(heads)), *re.findall(r"`(\w+)[`=]", text)}


def test_every_public_function_and_class_explains_every_argument():
    gaps = {}
    for package in (ps, fp8, layers):
        for path, value in public_callables(package.__name__, package):
            missing = [name for name in arguments_of(value) if name not in explained_by(value)]
            if missing or not inspect.getdoc(value):
                gaps[path] = missing or "no docstring"
    assert not gaps


def test_the_keywords_of_every_layer_are_explained():
    assert not LAYER_KEYWORDS - explained_by(layers.Linear)  # to which every other layer refers
