"""Real megatron-core on our groups. Each rank is a new process, which has not imported it yet."""

import ast
import importlib
import importlib.util
import os
import re
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import parallel_state as ps
from parallel_state.compat._megatron_release import read_release
from tests.core.test_against_megatron import plain
from tests.ranks import fake_world, on_ranks, run_ranks

NAME = "megatron.core.parallel_state"
CORE = Path(importlib.util.find_spec("megatron").submodule_search_locations[0]) / "core"
RELEASE = read_release(CORE)
IS_OLDEST = RELEASE.version == (0, 16)


def install():
    warnings.simplefilter("ignore")
    ps.compat.install_as_megatron()
    return importlib.import_module(NAME)


def load_original():
    spec = importlib.util.spec_from_file_location(
        "megatron.core.original", CORE / "parallel_state.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def names_used_by(source):
    """What a module imports from `parallel_state`, or looks up on it under any alias."""
    nodes, aliases = list(ast.walk(ast.parse(source))), set()
    for node in nodes:
        if (
            isinstance(node, ast.ImportFrom)
            and (node.module or "").rpartition(".")[2] == "parallel_state"
        ):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            named = [
                alias
                for alias in node.names
                if alias.name.rpartition(".")[2] in ("parallel_state", "mpu")
            ]
            aliases.update(alias.asname or alias.name for alias in named)
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            yield node.attr


def names_defined_by(source):
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign) and node.targets[0].id.isupper():
            yield node.targets[0].id


@pytest.mark.slow
@on_ranks(1, backend=None)
def test_the_stand_in_serves_every_name_that_megatron_defines_or_uses(rank):
    # As under a launcher, where a size accessor called by an import would raise.
    os.environ["WORLD_SIZE"] = "8"
    warnings.simplefilter("ignore")
    ps.compat.install_as_megatron()
    assert "megatron.core" not in sys.modules
    import megatron.core.parallel_state

    stand_in = install()
    assert megatron.core.parallel_state is megatron.core.mpu is stand_in
    assert (stand_in.initialize_model_parallel is ps.initialize_model_parallel) == IS_OLDEST

    sources = [
        text
        for path in CORE.rglob("*.py")
        if re.search(r"parallel_state|\bmpu\b", text := path.read_text())
    ]
    used = {name for source in sources for name in names_used_by(source)}
    defined = set(names_defined_by((CORE / "parallel_state.py").read_text()))
    assert len(used) > 30 and "get_global_memory_buffer" in used
    original = load_original()
    assert [name for name in used if hasattr(stand_in, name) != hasattr(original, name)] == []
    # Frameworks tell releases apart by these.
    for name in ("get_gtp_weight_remat_group", "is_unitialized", "_DYNAMIC_DP_CP_GROUPS"):
        assert hasattr(stand_in, name) == hasattr(original, name)
    assert [name for name in sorted(defined) if not hasattr(stand_in, name)] == []
    assert {name for name in defined if name[0] != "_"} <= set(stand_in.__all__)
    assert "use" not in stand_in.__all__

    generator = stand_in.RankGenerator(tp=2, ep=1, dp=2, pp=2, cp=1, order="tp-dp-pp")
    assert generator.get_ranks("dp") == [
        list(group) for group in ps.Layout(8, tp=2, pp=2).groups("dp")
    ]
    with pytest.raises(ps.ParallelStateError, match=f"has no 'get_future_group'.*{RELEASE}"):
        stand_in.get_future_group()
    assert not hasattr(stand_in, "get_future_group")


@on_ranks(1, backend=None)
def test_installing_too_late_is_refused(rank):
    warnings.simplefilter("ignore")
    theirs = importlib.import_module(NAME)
    with pytest.raises(ps.StateError, match="too late.*Call it first"):
        ps.compat.install_as_megatron()
    assert importlib.import_module(NAME) is theirs


def compare_globals(stand_in, original):
    names = [name for name in vars(original) if re.fullmatch("_[A-Z_]+", name)]
    names = [name for name in names if not name.endswith(("BUFFER", "CALLBACKS"))]
    assert len(names) > 45
    assert {n: plain(getattr(stand_in, n)) for n in names} == {
        n: plain(getattr(original, n)) for n in names
    }


def check_reading_globals(stand_in):
    options = {
        "tensor_model_parallel_size": 2,
        "pipeline_model_parallel_size": 3,
        "virtual_pipeline_model_parallel_size": 2,
        "context_parallel_size": 4,
        "hierarchical_context_parallel_sizes": [2, 2],
        "hybrid_context_parallel": True,
        "expert_model_parallel_size": 2,
        "expert_tensor_parallel_size": 4,
        "num_distributed_optimizer_instances": 2,
        "create_all_gather_group": True,
        "dynamic_context_parallel": True,
    }
    keywords = RELEASE.functions["initialize_model_parallel"].parameters
    options = {name: value for name, value in options.items() if name in keywords}
    if "dynamic_context_parallel" in options:
        options.pop("hybrid_context_parallel", None)
    with_gtp = {**options, "num_distributed_optimizer_instances": 1}
    if "gtp_remat_size" in keywords:
        with_gtp.update(gtp_remat_size=2, expert_gtp_remat_size=2)
    dist.barrier = torch.cuda.current_device = torch.cuda.synchronize = mock.Mock()
    for me, arguments in ((5, options), (45, with_gtp), (90, options)):  # one rank of each stage
        ps.destroy_model_parallel()
        fake_world(me, 96)
        original = load_original()
        # A Gloo twin would wait for its peers.
        original.create_group = lambda ranks, **_: dist.new_group(ranks)
        compare_globals(stand_in, original)
        for module in (stand_in, original):  # the second reads the first, for its result
            module.initialize_model_parallel(**arguments)
        compare_globals(stand_in, original)
    return original


def check_assigning_globals(stand_in, original):
    getters = [
        name for name in vars(original) if re.fullmatch("get_.*_parallel_(rank|world_size)", name)
    ]
    overrides = [name for name in vars(original) if name.startswith(("_MPU_", "_VIRTUAL_"))]
    assert len(overrides) == 12
    for name in overrides:
        for value in (7, getattr(stand_in, name)):
            for module in (original, stand_in):
                setattr(module, name, value)
            compare_globals(stand_in, original)
            assert [getattr(ps, n)() for n in getters] == [
                getattr(original, n)() for n in getters
            ], name

    with mock.patch.object(stand_in, "_MPU_TENSOR_MODEL_PARALLEL_RANK", 1):
        assert ps.get_tensor_model_parallel_rank() == 1
    assert ps.get_tensor_model_parallel_rank() == 0
    with pytest.raises(ps.ArgumentError, match="rank=-1"):
        stand_in._MPU_TENSOR_MODEL_PARALLEL_RANK = -1

    stand_in._TENSOR_MODEL_PARALLEL_GROUP = ps.get_tensor_model_parallel_group()
    with pytest.raises(
        ps.StateError, match="_TENSOR_MODEL_PARALLEL_GROUP cannot be set.*create_context"
    ):
        stand_in._TENSOR_MODEL_PARALLEL_GROUP = ps.get_context_parallel_group()
    stand_in._A_FRAMEWORKS_OWN = 3
    assert stand_in._A_FRAMEWORKS_OWN == 3
    ps.compat._megatron._original()._FROM_A_LATER_VERSION = None
    with pytest.raises(ps.StateError, match="_FROM_A_LATER_VERSION cannot be set"):
        stand_in._FROM_A_LATER_VERSION = 1


@on_ranks(1, backend=None)
def test_private_globals_read_and_write_as_in_megatron_or_are_refused(rank):
    stand_in = install()
    check_assigning_globals(stand_in, check_reading_globals(stand_in))
    scaled = torch.compile(
        lambda x: x * stand_in.get_context_parallel_world_size(), fullgraph=True, backend="eager"
    )
    assert scaled(torch.ones(())) == 4
    scaled = torch.compile(
        lambda x: x * stand_in.get_data_parallel_world_size(True), fullgraph=True, backend="eager"
    )
    assert scaled(torch.ones(())) == 16


def check_layers(sequence_parallel):
    """Megatron's embedding, two linear layers and cross entropy, against plain torch."""
    from megatron.core import ModelParallelConfig, tensor_parallel

    config = ModelParallelConfig(
        tensor_model_parallel_size=2,
        sequence_parallel=sequence_parallel,
        use_cpu_initialization=True,
    )
    common = {"config": config, "init_method": torch.nn.init.normal_}
    embedding = tensor_parallel.VocabParallelEmbedding(
        12, 8, reduce_scatter_embeddings=sequence_parallel, **common
    )
    up = tensor_parallel.ColumnParallelLinear(8, 16, bias=False, **common)
    down = tensor_parallel.RowParallelLinear(
        16, 8, bias=False, input_is_parallel=True, skip_bias_add=False, **common
    )
    head = tensor_parallel.ColumnParallelLinear(8, 12, bias=False, **common)

    torch.manual_seed(ps.get_data_parallel_rank())  # so that a sum over the wrong ranks would show
    modules, dims, me = (
        (embedding, up, down, head),
        (0, 0, 1, 0),
        ps.get_tensor_model_parallel_rank(),
    )
    whole = [
        (torch.randn(shape) / 2).requires_grad_() for shape in ((12, 8), (16, 8), (8, 16), (12, 8))
    ]
    for module, weight, dim in zip(modules, whole, dims, strict=True):
        module.weight.data.copy_(weight.chunk(2, dim)[me])
    tokens, target = torch.randint(12, (3, 4)), torch.randint(12, (4, 3))

    x = embedding(tokens) if sequence_parallel else embedding(tokens).transpose(0, 1).contiguous()
    loss = tensor_parallel.vocab_parallel_cross_entropy(head(down(up(x)[0].tanh())[0])[0], target)
    logits = (whole[0][tokens.T] @ whole[1].T).tanh() @ whole[2].T @ whole[3].T
    expected = F.cross_entropy(logits.permute(0, 2, 1), target, reduction="none")
    assert_close(loss, expected)
    (loss.sum() + expected.sum()).backward()
    for module, weight, dim in zip(modules, whole, dims, strict=True):
        assert_close(module.weight.grad, weight.grad.chunk(2, dim)[me], rtol=1e-4, atol=1e-5)


def check_mappings(rank):
    from megatron.core import tensor_parallel
    from megatron.core.process_groups_config import ProcessGroupCollection

    pair, mine = [rank // 2 * 2, rank // 2 * 2 + 1], torch.tensor([[float(rank)]])
    assert tensor_parallel.gather_from_tensor_model_parallel_region(mine).tolist() == [pair]
    assert tensor_parallel.gather_from_sequence_parallel_region(mine).T.tolist() == [pair]
    assert tensor_parallel.reduce_from_tensor_model_parallel_region(mine.clone()) == sum(pair)
    assert tensor_parallel.scatter_to_sequence_parallel_region(torch.tensor(pair)) == rank

    collection = ProcessGroupCollection.use_mpu_process_groups()
    assert collection.tp is ps.get_tensor_model_parallel_group()
    assert dist.get_process_group_ranks(collection.dp_cp) == [rank % 2, rank % 2 + 2]


def check_buffers(stand_in):
    assert stand_in._GLOBAL_MEMORY_BUFFER is ps.get_global_memory_buffer()
    # Sequence parallelism gathered into it.
    assert ("mpu", torch.float32) in ps.get_global_memory_buffer().buffer
    if IS_OLDEST:
        with pytest.raises(ps.NotInitializedError, match="symmetric"):
            stand_in.get_global_symmetric_memory_buffer()
        stand_in._set_global_symmetric_memory_buffer()
        symmetric = ps.get_global_symmetric_memory_buffer()
        assert isinstance(symmetric, stand_in.GlobalSymmetricMemoryBuffer)
    stand_in._GLOBAL_MEMORY_BUFFER = theirs = stand_in.GlobalMemoryBuffer()
    assert ps.get_global_memory_buffer() is theirs
    stand_in.destroy_model_parallel()
    assert stand_in._GLOBAL_MEMORY_BUFFER is None
    assert getattr(stand_in, "_GLOBAL_SYMMETRIC_MEMORY_BUFFER", None) is None


def run_megatrons_layers(rank):
    stand_in = install()
    ps.initialize_model_parallel(tensor_model_parallel_size=2)
    check_layers(sequence_parallel=False)
    # Where Megatron puts whatever it gathers.
    with mock.patch("torch.cuda.current_device", return_value="cpu"):
        check_layers(sequence_parallel=True)
        check_mappings(rank)
    check_buffers(stand_in)


@on_ranks(1, backend=None, timeout=300)
def test_megatrons_layers_mappings_and_cross_entropy_run_on_our_groups(rank):
    install()
    run_ranks(4, run_megatrons_layers, fork=True)


@on_ranks(1, backend=None)
def test_groups_that_the_release_would_misread_are_refused(rank):
    install()
    fake_world(0, 8)
    for first_served, message, options in (
        ((0, 19), "knows no GTP", {"gtp_remat_size": 2}),
        ((0, 21), "one number for both", {"expert_num_distributed_optimizer_instances": 2}),
    ):
        is_served = first_served <= RELEASE.version
        with nullcontext() if is_served else pytest.raises(ps.LayoutError, match=message):
            ps.initialize_model_parallel(**options).process_group_collection()
        assert ps.is_initialized() == is_served
        ps.destroy_model_parallel()


def pretend_release(folder, minor):
    """A package with one function that no release has, and one argument."""
    core = folder / "megatron" / "core"
    core.mkdir(parents=True)
    (core.parent / "__init__.py").touch()
    (core / "__init__.py").write_text("from .parallel_state import get_ring_group")
    (core / "package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\nPATCH = 3\n")
    (core / "parallel_state.py").write_text(
        "def get_ring_group(): pass\ndef get_tensor_model_parallel_rank(ring=False): pass"
    )
    sys.path.insert(0, str(folder))


@on_ranks(1, backend=None)
def test_a_release_that_it_does_not_know_gets_a_clear_message(rank, tmp_path):
    pretend_release(tmp_path / "newer", 22)
    with pytest.raises(ps.StateError, match="0.22.3, .* only 0.16 to 0.21.*group_collection"):
        ps.compat.install_as_megatron()

    pretend_release(tmp_path / "older", 12)
    ps.compat.install_as_megatron()
    with pytest.warns(RuntimeWarning, match="0.16 to 0.21, and this is megatron-core 0.12.3"):
        stand_in = importlib.import_module(NAME)
    with pytest.raises(ps.StateError, match=r"0.12.3 calls parallel_state.get_ring_group\(\)"):
        stand_in.get_ring_group()
    assert stand_in.get_tensor_model_parallel_rank(False) == 0
    with pytest.raises(ps.ArgumentError, match="passes ring=True"):
        stand_in.get_tensor_model_parallel_rank(True)
