"""Imports go down, never up, and enter a folder through its `__init__`."""

import graphlib

import pytest

from .sources import (
    PACKAGES,
    SOURCES,
    imports_of,
    is_inside,
    is_ours,
    names_defined_at_the_top,
    offered_by,
    words_in,
)

# From the bottom up. A unit imports only from the levels below its own.
LEVELS = [
    ["parallel_state._errors", "parallel_state._simulation", "parallel_state._log"],
    ["parallel_state._validation", "parallel_state._encoding", "parallel_state._gpus"],
    ["parallel_state._allow", "parallel_state._unimplemented"],
    ["parallel_state._torch_private"],
    ["parallel_state._topology", "parallel_state._recomputation", "parallel_state._waits"],
    ["parallel_state._sharding"],
    ["parallel_state._launch"],
    ["parallel_state._peers"],
    ["parallel_state._groups"],
    ["parallel_state._launch.join"],
    ["parallel_state._watchdog", "parallel_state.rng"],
    ["parallel_state._accessors", "parallel_state._preemption", "parallel_state._sampler"],
    ["parallel_state._api"],
    ["parallel_state.compat"],
    ["parallel_state.__init__"],
    ["fp8._recipes"],
    ["fp8._casts"],
    ["fp8._delayed"],
    ["fp8._autocast", "fp8._monitor", "fp8._weight_cache"],
    ["fp8._calls"],
    ["fp8.__init__"],
    ["layers._backends"],
    ["layers._ops", "layers._te_functions"],
    ["layers._modules", "layers.mappings", "layers.distributed"],
    ["layers._index"],
    ["layers._checkpoint", "layers._checks"],
    ["layers._checks.audit"],
    ["layers._convert"],
    ["layers._training"],
    ["layers._checks.verify"],
    ["layers._models"],
    ["layers.__init__"],
    ["parallel_state_cli"],
]
LEVEL_OF = {unit: level for level, units in enumerate(LEVELS) for unit in units}
# Two methods of a context serve other libraries, and load their code when they are called.
UPWARD = {
    ("parallel_state._groups.context", "parallel_state.compat._megatron_collection"),
    ("parallel_state._groups.context", "parallel_state.compat._userbuffers"),
}

# The `__init__` of a top-level package is what users get, so the library reaches past it.
# `layers._checks` only holds two units.
INNER_FOLDERS = {package for package in PACKAGES if "." in package} - {"layers._checks"}
IMPORTED_BY_NAME = {
    "parallel_state.rng._internal",  # `rng` is public, so its `__init__` is for users
    "parallel_state._launch.join",  # it needs torch, which its folder's `__init__` must not
    *(target for _, target in UPWARD),
}


def file_of(module):
    return f"{module}.__init__" if module in PACKAGES else module


def unit_of(module):
    return max((unit for unit in LEVEL_OF if is_inside(file_of(module), unit)), key=len)


def our_imports():
    return [
        (module, found)
        for module in SOURCES
        for found in imports_of(module)
        if is_ours(found.source)
    ]


def test_imports_go_down():
    upward = [
        f"{module} imports {found.target}"
        for module, found in our_imports()
        if unit_of(found.target) != unit_of(module)
        and LEVEL_OF[unit_of(found.target)] >= LEVEL_OF[unit_of(module)]
        and (module, found.target) not in UPWARD
    ]
    assert not upward


def test_a_folder_is_entered_through_its_init():
    intruders = [
        f"{module} imports {found.target}"
        for module, found in our_imports()
        for folder in INNER_FOLDERS
        if found.target.startswith(f"{folder}.")
        and not is_inside(module, folder)
        and not (found.source == folder and found.name in offered_by(folder))
        and found.target not in IMPORTED_BY_NAME
    ]
    assert not intruders


def test_a_folder_lists_what_others_take_from_it():
    unlisted = [
        f"{module} takes {found.name} from {found.source}"
        for module, found in our_imports()
        if found.target == found.source
        and found.source in INNER_FOLDERS
        and found.name not in {None, "*", *offered_by(found.source)}
    ]
    assert not unlisted


def test_a_private_folder_offers_nothing_that_no_other_uses():
    def is_used(folder, name):
        outside = (module for module in SOURCES if not is_inside(module, folder))
        return any(name in words_in(module) for module in outside)

    folders = {folder for folder in INNER_FOLDERS if "._" in folder} - {"parallel_state._accessors"}
    assert not [
        f"{one}.{name}" for one in folders for name in offered_by(one) if not is_used(one, name)
    ]


def test_no_imports_go_round():
    graph = {
        module: {
            file_of(found.target)
            for found in imports_of(module, top_level_only=True)
            if is_ours(found.source)
        }
        for module in SOURCES
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_the_detectors_of_a_missing_rank_share_a_log_and_reports_and_do_not_know_each_other():
    detectors = [
        f"parallel_state._peers.{name}" for name in ("roll_call", "step_calls", "error_propagation")
    ]
    theirs = {name for one in detectors for name in names_defined_at_the_top(one)}
    watchdog = [module for module in SOURCES if is_inside(module, "parallel_state._watchdog")]
    for modules in [*([one] for one in detectors), watchdog]:
        found = [one for module in modules for one in imports_of(module)]
        assert {"missing_ranks"} <= {one.name for one in found}
        assert {"CallLog", "world_log"} & {one.name for one in found}
        assert not [one for one in found if one.target in detectors or one.name in theirs]


def test_the_topology_loads_without_torch():
    packages = {
        found.source.split(".")[0]
        for module in SOURCES
        if is_inside(module, "parallel_state._topology")
        for found in imports_of(module, top_level_only=True)
    }
    assert "parallel_state" in packages
    assert "torch" not in packages
