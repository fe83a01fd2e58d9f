"""Who may use private names: ours, torch's and transformers'."""

import ast
import importlib
from collections import defaultdict

import pytest
import torch

import parallel_state as ps

from .sources import (
    EXAMPLES,
    SOURCES,
    imports_of,
    is_inside,
    is_ours,
    is_private,
    tree_of,
    words_in,
)

TORCH_PRIVATE = "parallel_state._torch_private"
TRANSFORMERS_PRIVATE = "layers._convert.transformers_private"
NULL_GPU = "parallel_state_cli._dry_run"  # it is outside the library, and replaces parts of torch
# Of the standard library, Megatron and Transformer Engine.
NOT_TORCHS = {
    "_ActionsContainer",
    "_GLOBAL_MEMORY_BUFFER",
    "_ArgumentGroup",
    "_asdict",
    "_current_frames",
    "_data",
    "_exit",
    "_getframe",
    "_replace",
    "_run_exitfuncs",
    "_scale_inv",
    "_shutdown",
}


def attributes_in(module):
    return [node for node in ast.walk(tree_of(module)) if isinstance(node, ast.Attribute)]


def names_defined_in(module):
    names = set()
    for node in ast.walk(tree_of(module)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    stored = (node for node in attributes_in(module) if isinstance(node.ctx, ast.Store))
    return names | {node.attr for node in stored if ast.unparse(node).startswith("self.")}


@pytest.mark.parametrize("module", ["layers._models.gpt", *EXAMPLES])
def test_the_reference_model_and_the_examples_use_public_names_alone(module):
    for source, name in imports_of(module):
        if not is_ours(source):
            continue
        if module in EXAMPLES:
            assert not any(map(is_private, [*source.split("."), name or ""])), (source, name)
        elif name is None:
            assert not any(map(is_private, source.split("."))), source
        else:  # it is a part of `layers`, whose `__init__` it cannot import
            package = importlib.import_module(source.split(".")[0])
            assert name in package.__all__
            assert getattr(package, name) is getattr(importlib.import_module(source), name)

    own = names_defined_in(module)
    for node in attributes_in(module):
        if is_private(node.attr):
            assert ast.unparse(node.value) == "self", ast.unparse(node)
            assert node.attr in own, ast.unparse(node)


def test_one_folder_has_every_use_of_torchs_private_names():
    exempt = TORCH_PRIVATE, NULL_GPU
    others = [one for one in SOURCES if not any(is_inside(one, folder) for folder in exempt)]
    ours = set().union(*map(names_defined_in, SOURCES), *(m.split(".") for m in SOURCES))
    # Some of our classes happen to have attributes of the same names as these.
    of_torch = {*dir(torch.nn.Module()), *dir(torch.Tensor)}

    def is_torchs(node, module):
        if not is_private(node.attr) or node.attr in NOT_TORCHS:
            return False
        if node.attr not in of_torch:
            return node.attr not in ours and not is_inside(module, TRANSFORMERS_PRIVATE)
        owner = ast.unparse(node.value)
        is_own = owner == "self" and node.attr in names_defined_in(module)
        return not is_own

    uses = [
        f"{module}: {ast.unparse(node)}"
        for module in others
        for node in attributes_in(module)
        if is_torchs(node, module)
    ]
    uses += [
        f"{module}: {found}"
        for module in others
        for found in imports_of(module)
        if found.source.startswith("torch")
        and any(map(is_private, [*found.source.split("."), found.name or ""]))
    ]
    assert not uses
    inside = f"{TORCH_PRIVATE}.modules"
    assert any(is_torchs(node, inside) for node in attributes_in(inside))


def test_one_folder_imports_transformers():
    """The test above keeps its private names there too, since they are not ours."""
    packages = {"transformers", "peft", "huggingface_hub"}
    importers = {
        module
        for module in SOURCES
        if "import_extra" in words_in(module)
        or any(found.source.split(".")[0] in packages for found in imports_of(module))
    }
    others = [module for module in importers if not is_inside(module, TRANSFORMERS_PRIVATE)]
    # `plan` downloads a configuration, and must not import torch.
    assert len(importers) > 1 and others == ["parallel_state_cli._plan.model_shape"]
    for module in importers:  # it is optional, and slow to import
        at_the_top = imports_of(module, top_level_only=True)
        assert not packages & {found.source.split(".")[0] for found in at_the_top}, module


def test_one_folder_has_every_use_of_a_contexts_private_names():
    context = ps.ParallelContext.offline(ps.Layout(1), rank=0)
    private = set(filter(is_private, dir(context)))

    def uses_in(module):
        found = (node for node in attributes_in(module) if node.attr in private)
        return [ast.unparse(node) for node in found if ast.unparse(node.value) != "self"]

    users = {module: uses for module in SOURCES if (uses := uses_in(module))}
    assert "parallel_state._groups.queries" in users
    assert not {m: uses for m, uses in users.items() if not is_inside(m, "parallel_state._groups")}


def test_no_class_name_means_two_things():
    modules_by_name = defaultdict(list)
    for module in SOURCES:
        for node in ast.walk(tree_of(module)):
            if isinstance(node, ast.ClassDef):
                modules_by_name[node.name.lstrip("_")].append(module)
    assert not {name: modules for name, modules in modules_by_name.items() if len(modules) > 1}
