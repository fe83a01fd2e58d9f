"""Our accessors beside real megatron-core's, on the fake back end."""

import importlib
import inspect
import itertools
import random
import warnings

import torch.distributed as dist

import parallel_state as ps
from tests.ranks import fake_world, on_ranks

# Megatron's building blocks, which are neither accessors nor setters.
NOT_ACCESSORS = {
    "create_group",
    "create_hierarchical_groups",
    "create_hybrid_dp_cp_groups",
    "generate_masked_orthogonal_rank_groups",
    "overwrite_nccl_comm_cfgs",
}
NOT_COMPARABLE = {"get_nccl_options", "get_global_memory_buffer"}
VALUES = {"vp_stage": [None, 0, 1, 2], "group_size": [1, 2, 4, 8]}


def load_megatron():
    warnings.simplefilter("ignore")
    return importlib.import_module("megatron.core.parallel_state")


def public_functions(module):
    functions = inspect.getmembers(module, inspect.isfunction)
    return {
        n: f
        for n, f in functions
        if f.__module__ == module.__name__ and n[0] != "_" and n not in NOT_ACCESSORS
    }


def outcome(function, arguments):
    def plain(value):
        if isinstance(value, dist.ProcessGroup):
            return "group", dist.get_process_group_ranks(value)
        return [plain(item) for item in value] if isinstance(value, list) else value

    try:
        return plain(function(**arguments))
    except (AssertionError, KeyError):
        return "refused"


def compare_accessors(megatron, case):
    compared = 0
    for name, theirs in public_functions(megatron).items():
        if name.startswith(("get_", "is_", "has_", "model_")) and name not in NOT_COMPARABLE:
            names = list(inspect.signature(theirs).parameters)
            for values in itertools.product(
                *(VALUES.get(argument, [False, True]) for argument in names)
            ):
                arguments = dict(zip(names, values, strict=True))
                expected, found = outcome(theirs, arguments), outcome(getattr(ps, name), arguments)
                if expected == "refused" and arguments.get("check_initialized") is False:
                    expected = None  # Megatron raises a KeyError for a hybrid group all the same
                assert found == expected, f"{name}({arguments}) under {case}"
                compared += 1
    return compared


def random_case(draw):
    tp, cp, dp, pp = (draw.choice([1, 1, 2, 2, 3, 4]) for _ in range(4))
    order = draw.sample(["tp", "cp", "ep", "dp"], 4)
    order.insert(draw.choice([4, 4, 4, 0, 1, 2, 3]), "pp")
    options = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
        "virtual_pipeline_model_parallel_size": draw.choice([None, None, 2, 3]),
        "expert_model_parallel_size": draw.choice([1, 1, 2, cp, dp]),
        "expert_tensor_parallel_size": draw.choice([None, 1, 2]),
        "num_distributed_optimizer_instances": draw.choice([1, 1, 2, dp]),
        "hierarchical_context_parallel_sizes": draw.choice(
            [None, [cp, 1], [2, 2] if cp == 4 else [1, cp]]
        ),
        "hybrid_context_parallel": draw.random() < 0.3,
        "create_gloo_process_groups": draw.random() < 0.7,
        "create_all_gather_group": draw.random() < 0.3,
        "get_embedding_ranks": draw.choice([None, None, lambda ranks: ranks[::2]]),
        "get_position_embedding_ranks": draw.choice([None, None, lambda ranks: ranks[-2:]]),
        "order": "-".join(order),
    }
    world = tp * cp * dp * pp
    return world, draw.randrange(world), options


@on_ranks(1, backend=None, timeout=300)
def test_accessors_and_setters_agree_on_random_layouts(rank):
    megatron, draw = load_megatron(), random.Random(0)
    real_new_group = dist.new_group
    # Gloo twins would wait for ranks that do not exist.
    megatron.create_group = lambda ranks, **_: real_new_group(ranks)
    pristine = {name: value for name, value in vars(megatron).items() if name.isupper()}
    layouts = refused = 0
    while layouts < 150:
        world, me, options = case = random_case(draw)
        ps.destroy_model_parallel()
        vars(megatron).update(pristine, _HYBRID_DP_CP_GROUPS={})  # its own teardown misses some
        fake_world(me, world)
        try:
            megatron.initialize_model_parallel(**options)
        except (AssertionError, RuntimeError) as error:
            # We allow any order that gives experts the same pipelines.
            if "pp-last" not in str(error):
                try:
                    ps.initialize_model_parallel(**options)
                except ps.LayoutError:
                    refused += 1
                else:
                    raise AssertionError(f"Megatron refuses {case}: {error}") from None
            continue
        ps.initialize_model_parallel(**options)
        assert compare_accessors(megatron, case) > 130
        for name in draw.sample(
            [name for name in public_functions(megatron) if name.startswith("set_")], 3
        ):
            value = draw.choice([None, 1 if "size" in name else 0])
            for module in (megatron, ps):
                getattr(module, name)(value)
            case = (*case, name, value)
        compare_accessors(megatron, case)
        layouts += 1
    assert refused > 50


@on_ranks(1, backend=None)
def test_every_public_function_has_megatrons_signature(rank):
    functions = public_functions(load_megatron())
    assert len(functions) > 75
    for name, theirs in functions.items():
        expected, found = (
            [
                (p.name, p.kind, p.default)
                for p in inspect.signature(f).parameters.values()
                if p.kind != p.KEYWORD_ONLY
            ]
            for f in (theirs, getattr(ps, name))
        )
        assert found == expected, name
