"""`python -m benchmarks [name ...]` prints Markdown tables.

With no name it runs all but those that need a GPU, `gpu` and `kernels`, or torch's build for CUDA,
`host` and `dry_run`.
`python -m benchmarks convert_sweep` times nothing, runs alone, and has flags of its own.
"""

import argparse
import importlib
import sys

from .harness import print_table

TIMED_ON_CPU = (
    "groups",
    "accessors",
    "mlp",
    "fp8_linear",
    "manager",
    "dropout",
    "attention",
    "loss",
    "decoding",
    "experts",
    "clipping",
    "mixed_precision",
    "checkpoint",
    "reshard",
    "watchdog",
    "convert_step",
)
ON_CPU = (*TIMED_ON_CPU, "traffic")
_ALL = (*ON_CPU, "host", "dry_run", "gpu", "kernels")
_WITH_OWN_TABLES = ("traffic", "host", "dry_run")

if __name__ == "__main__":
    if sys.argv[1:2] == ["convert_sweep"]:
        sys.exit(importlib.import_module("benchmarks.convert_sweep").main(sys.argv[2:]))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(_ALL)}")
    names = parser.parse_args().names or ON_CPU
    if unknown := set(names) - set(_ALL):
        parser.error(f"there is no benchmark called {unknown.pop()!r}; use {', '.join(_ALL)}")
    if timed := [name for name in names if name not in _WITH_OWN_TABLES]:
        print_table(
            row for name in timed for row in importlib.import_module(f"benchmarks.{name}").run()
        )
    for name in filter(names.__contains__, _WITH_OWN_TABLES):
        importlib.import_module(f"benchmarks.{name}").show()
