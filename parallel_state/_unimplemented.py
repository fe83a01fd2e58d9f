"""Stand-ins for those public names of Transformer Engine that this library lacks.

A program can import one, and ask whether an object is an instance of it. Any use is an error that
says what to do instead.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ._errors import ArgumentError


class MissingAttribute(ArgumentError, AttributeError):
    """A member of a stand-in was asked for. So `hasattr` says that it has none."""


class _Unimplemented(type):
    """The type of a stand-in, which is a class with no instances."""

    _message: str

    def __call__(cls, *_args: object, **_kwargs: object) -> Any:
        raise ArgumentError(cls._message)

    def __getattr__(cls, _name: str) -> Any:
        raise MissingAttribute(cls._message)


class _UnimplementedSetting(_Unimplemented):
    """Programs make quantizers and name `DType`s as they are imported, and may never use them."""

    def __call__(cls, *_args: object, **_kwargs: object) -> Any:
        return _Unimplemented(cls.__name__, (), {"_message": cls._message})

    def __getattr__(cls, name: str) -> Any:
        return cls() if name.startswith("k") else super().__getattr__(name)  # as in kFloat8E4M3


def stand_ins(module: str, names_by_advice: Mapping[str, str]) -> Callable[[str], type]:
    """The `__getattr__` of `module`. Each advice is for some names, with spaces between them."""
    found = {}
    for advice, names in names_by_advice.items():
        for name in names.split():
            message = f"{module} does not implement Transformer Engine's {name}. {advice}"
            is_setting = name.endswith(("Quantizer", "DType"))
            kind = _UnimplementedSetting if is_setting else _Unimplemented
            found[name] = kind(name, (), {"__module__": module, "_message": message})

    def get(name: str) -> type:
        if name not in found:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return found[name]

    return get
