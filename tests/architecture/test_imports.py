"""Imports go down, never up, and enter a folder through its `__init__`."""

import graphlib

import pytest

from .sources import PACKAGES, SOURCES, imports_of, is_inside, is_ours, offered_by

# From the ground up. A room imports only from the floors below its own.
FLOORS = [
    ["parallel_state._errors", "parallel_state._simulation"],
    ["parallel_state._checks"],
    ["parallel_state._allow"],
    ["parallel_state._torch_private"],
    ["parallel_state._topology"],
    ["parallel_state._sharding"],
    ["parallel_state._launch"],
    ["parallel_state._runtime"],
    ["parallel_state.rng"],
    ["parallel_state._accessors"],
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
    ["layers._ops"],
    ["layers._modules", "layers.mappings"],
    ["layers._state"],
    ["layers._checks"],
    ["layers._training"],
    ["layers._verify"],
    ["layers._models"],
    ["layers.__init__"],
    ["parallel_state_cli"],
]
FLOOR_OF = {room: floor for floor, rooms in enumerate(FLOORS) for room in rooms}

# The `__init__` of a top-level package is what users get, so the library reaches past it.
INNER_FOLDERS = {package for package in PACKAGES if "." in package}
# `rng` is public, so its `__init__` cannot list what only the library may use.
SIDE_DOORS = {"parallel_state.rng._internal"}


def file_of(module):
    return f"{module}.__init__" if module in PACKAGES else module


def room_of(module):
    (room,) = (room for room in FLOOR_OF if is_inside(file_of(module), room))
    return room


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
        if room_of(found.target) != room_of(module)
        and FLOOR_OF[room_of(found.target)] >= FLOOR_OF[room_of(module)]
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
        and found.target not in SIDE_DOORS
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


def test_the_topology_loads_without_torch():
    packages = {
        found.source.split(".")[0]
        for module in SOURCES
        if is_inside(module, "parallel_state._topology")
        for found in imports_of(module, top_level_only=True)
    }
    assert "parallel_state" in packages
    assert "torch" not in packages
