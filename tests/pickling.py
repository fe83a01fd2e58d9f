"""Sending a test to other processes. Closures need cloudpickle, so the GPU tests use none."""

import importlib
import inspect
import io
import pickle
from pickle import loads

__all__ = ["dumps", "loads"]


class _TestPickler(pickle.Pickler):
    """A decorator has taken over a test's name, so pickle would not find the function under it."""

    def reducer_override(self, value):
        if inspect.isfunction(value) and value.__name__.startswith("test_"):
            return _undecorated, (value.__module__, value.__name__)
        return NotImplemented


def _undecorated(module, name):
    return inspect.unwrap(getattr(importlib.import_module(module), name))


try:
    from cloudpickle import dumps
except ImportError:

    def dumps(value):
        file = io.BytesIO()
        _TestPickler(file).dump(value)
        return file.getvalue()
