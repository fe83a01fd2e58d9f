"""Every mutable global is listed, with its reason."""

import ast
import re

from .sources import ROOT, SOURCES, tree_of

CHANGING_METHODS = {"add", "append", "clear", "extend", "pop", "setdefault", "update"}
# They are named like variables, and never change.
STATELESS = {
    "parallel_state._torch_private.kernels.current_gpu",
    "parallel_state._torch_private.kernels.current_raw_stream",
    "layers._backends.native._aten",
    "layers._backends.triton.kernels.tiles.tile_kernel",
    "layers._te_functions.fp8_model_init",
    "parallel_state._log.logger",
    "parallel_state._torch_private.attention._aten",
    "parallel_state.compat._deepspeed.deepspeed_mpu",
}


def assigned_at_the_top(tree):
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (target.id for target in targets if isinstance(target, ast.Name))


def changed_by(function):
    """The names that it rebinds as globals, or whose objects it writes to."""
    for node in ast.walk(function):
        if isinstance(node, ast.Global):
            yield from node.names
        elif isinstance(node, ast.Subscript | ast.Attribute):
            is_method = getattr(node, "attr", None) in CHANGING_METHODS
            if is_method or not isinstance(node.ctx, ast.Load):
                yield ast.unparse(node.value)


def state_of(module):
    tree = tree_of(module)
    names = set(assigned_at_the_top(tree))
    state = {name for name in names if re.fullmatch(r"_?[a-z]\w*", name)}
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef):
            state |= names & set(changed_by(function))
            decorators = " ".join(map(ast.unparse, function.decorator_list))
            if re.search(r"\b(lru_)?cache\b", decorators):
                state.add(function.name)
    return {f"{module}.{name}" for name in state}


def test_every_mutable_global_is_listed():
    text = (ROOT / "tests/architecture/global_state.txt").read_text()
    listed = set(re.findall(r"^([\w.]+): \S", text, re.MULTILINE))
    assert listed == set().union(*map(state_of, SOURCES)) - STATELESS
