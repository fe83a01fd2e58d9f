"""Imports Transformer Engine's Python on a CPU, by renaming devices in its modules as they load."""

import enum
import importlib.abc
import importlib.machinery
import os
import re
import sys
import types
from unittest import mock

import torch

from . import te_kernels

_REWRITES = [
    (r'(?m)^(load_framework_extension\("torch"\)|_load_library\(\))$', ""),
    (r'torch\.device\("cuda", torch\.cuda\.current_device\(\)\)', 'torch.device("cpu")'),
    (
        r"from torch.cuda import _lazy_call, _lazy_init",
        "_lazy_call, _lazy_init = (lambda f: f()), (lambda: None)",
    ),
    (r'"cuda"', '"cpu"'),
    (r"\.is_cuda\b", ".is_cpu"),
    (r"\.cuda\(\)", ".cpu()"),
    (r"\btorch\.cuda\.", "_hopper."),
    (r"torch\.is_autocast_enabled\(\)", 'torch.is_autocast_enabled("cpu")'),
]
# Imported by TE, but not needed for anything that we run.
_ABSENT = ("triton", "onnx", "onnxscript")


def install(folder):
    """Import the wheel that was unpacked into `folder`."""
    # The first skips its shared libraries.
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0")
    for module in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"):
        importlib.import_module(module)  # before they could take the stand-in for Triton
    sys.path.insert(0, str(folder))
    sys.modules["transformer_engine_torch"] = _extension(tuple(map(int, folder.name.split("."))))
    # A CUDA build of torch has loaded the real Triton, which cannot be imported twice.
    real = _take_modules()
    sys.meta_path[:0] = [_Rewriter(), absent := _Absent()]
    importlib.import_module("transformer_engine.pytorch")
    # Torch must not find the stand-ins.
    sys.meta_path.remove(absent)
    _take_modules()
    sys.modules.update(real)


def _take_modules():
    return {
        name: sys.modules.pop(name)
        for name in list(sys.modules)
        if name.partition(".")[0] in _ABSENT
    }


_HOPPER = types.SimpleNamespace(
    **vars(torch.cuda)
    | {
        "is_available": lambda: True,
        "current_device": lambda: "cpu",
        "device": lambda device: torch.cuda.device("cpu"),
        "synchronize": lambda *_: None,
        "is_current_stream_capturing": lambda: False,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: types.SimpleNamespace(major=9, minor=0),
        "nvtx": mock.MagicMock(),
        "default_generators": {"cpu": torch.default_generator, None: torch.default_generator},
    }
)


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):  # bypasses .pyc files, which hold the original
        text = self.get_source(name)
        for old, new in _REWRITES:
            text = re.sub(old, new, text)
        return compile(text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        module._hopper = _HOPPER
        super().exec_module(module)


class _Rewriter(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "transformer_engine.jax":
            raise ImportError(name)
        if not name.startswith("transformer_engine."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True)
            if name.split(".")[0] in _ABSENT
            else None
        )

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __version__="3.0.0")

    def exec_module(self, module):
        pass


class _Placeholder(type):
    """A name in the extension without a substitute.

    It can be imported and compared, but not called.
    """

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, _Placeholder(name, (), {}))
        return getattr(cls, name)

    def __int__(cls):
        return id(cls)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} has no CPU substitute")


def _extension(release):
    dtypes = {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6}
    dtypes |= {"kFloat8E4M3": 7, "kFloat8E5M2": 8, "kFloat4E2M1": 10}
    if release >= (2, 21):
        dtypes |= {"kFloat8E8M0": 9, "kFloat8UE5M3": 11}
    enums = {
        "DType": dtypes,
        "FP8FwdTensors": [
            f"GEMM{i}_{role}" for i in (1, 2, 3) for role in ("INPUT", "WEIGHT", "OUTPUT")
        ],
        "FP8BwdTensors": [f"GRAD_{role}{i}" for i in (1, 2, 3) for role in ("OUTPUT", "INPUT")],
        "NVTE_Fused_Attn_Backend": {
            "NVTE_No_Backend": -1,
            "NVTE_F16_arbitrary_seqlen": 1,
            "NVTE_FP8": 2,
        },
    }
    tex, placeholders = types.ModuleType("transformer_engine_torch"), _Placeholder("tex", (), {})
    for name, members in enums.items():
        setattr(tex, name, enum.IntEnum(name, members, start=0, module=tex.__name__))
    vars(tex).update(te_kernels.KERNELS, __getattr__=lambda name: getattr(placeholders, name))
    return tex
