"""Our accessors beside those of the installed megatron-core, on the fake back end."""

import copy
import dataclasses
import importlib
import inspect
import itertools
import random
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import parallel_state as ps
from parallel_state.compat._megatron import _STATELESS_FUNCTIONS
from parallel_state.compat._megatron_functions import adapt_function
from parallel_state.compat._megatron_release import read_release
from tests.ranks import fake_world, on_ranks

NOT_COMPARABLE = {"get_nccl_options", "get_global_memory_buffer"}
VALUES = {
    "vp_stage": [None, 0, 1, 2],
    "group_size": [1, 2, 3, 4, 8],
    "total_size": [1, 2, 12, 16, 31],
}


def load_megatron():
    warnings.simplefilter("ignore")
    return importlib.import_module("megatron.core.parallel_state")


def public_functions(module):
    return {
        name: function
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__
        and name[0] != "_"
        and name not in _STATELESS_FUNCTIONS
    }


def plain(value):
    """With each group as its members."""
    if isinstance(value, dist.ProcessGroup):
        return "group", dist.get_process_group_ranks(value)
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def outcome(function, *args, **kwargs):
    try:
        return plain(function(*args, **kwargs))
    except (AssertionError, KeyError):
        return "refused"


def compare_accessors(theirs, served, case):
    """What the stand-in serves, by position, and our own functions, by keyword."""
    compared = 0
    for name, function in theirs.items():
        if not name.startswith(("get_", "is_", "has_", "model_")) or name in NOT_COMPARABLE:
            continue
        if "hybrid" in name and ps.current().layout.gtp > 1:
            continue  # 0.19 then gives a group of another size than was asked for
        names = list(inspect.signature(function).parameters)
        for values in itertools.product(*(VALUES.get(one, [False, True]) for one in names)):
            arguments = dict(zip(names, values, strict=True))
            expected = outcome(function, *values)
            if expected == "refused" and "group_size" in names and not values[0]:
                expected = None  # Megatron raises a KeyError, though it was not to check
            assert outcome(served[name], *values) == expected, f"{name}{values} under {case}"
            if name != "get_all_ranks":  # which gained a field in 0.19
                assert outcome(getattr(ps, name), **arguments) == expected, f"{name} under {case}"
            compared += 1
    return compared


def random_case(draw, keywords):
    tp, cp, dp, pp = (draw.choice([1, 1, 2, 2, 3, 4]) for _ in range(4))
    gtp = draw.choice([1, 1, 2, 4]) if "gtp_remat_size" in keywords else 1
    order = draw.sample(["tp", "cp", "ep", "dp"], 4)
    order.insert(draw.choice([4, 4, 4, 0, 1, 2, 3]), "pp")
    if "gtp_remat_size" in keywords and draw.random() < 0.2:
        order.insert(draw.randrange(5), "gtp_remat")
    if cp == 1 and draw.random() < 0.3:
        order.remove("cp")
    size = tp * cp * dp * pp * gtp
    offset = draw.choice([0, 0, 3]) if "rank_offset" in keywords else 0
    options = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
        "virtual_pipeline_model_parallel_size": draw.choice([None, None, None, 2, 3]),
        "expert_model_parallel_size": draw.choice([1, 1, 2, cp, dp]),
        "expert_tensor_parallel_size": draw.choice([None, 1, 2]),
        "num_distributed_optimizer_instances": draw.choice([1, 1, 1, 2, dp]),
        "expert_num_distributed_optimizer_instances": draw.choice([None, None, 1, 2]),
        "hierarchical_context_parallel_sizes": draw.choice(
            [None, [cp, 1], [2, 2] if cp == 4 else [1, cp]]
        ),
        "hybrid_context_parallel": draw.random() < 0.3,
        "dynamic_context_parallel": draw.random() < 0.4,
        "min_dynamic_context_parallel_size": draw.choice([1, 1, 2]),
        "gtp_remat_size": gtp,
        "expert_gtp_remat_size": draw.choice([1, 1, gtp, 2]),
        "gtp_remat_num_sequence_shards": draw.choice([1, 2]) if gtp > 1 else 1,
        "create_gloo_process_groups": draw.random() < 0.7,
        "create_all_gather_group": draw.random() < 0.3,
        "get_embedding_ranks": draw.choice([None, None, lambda ranks: ranks[::2]]),
        "get_position_embedding_ranks": draw.choice([None, None, lambda ranks: ranks[-2:]]),
        "order": "-".join(order),
        "rank_offset": offset,
        "local_world_size": size if offset else None,
    }
    # Megatron's all-gather groups are wrong for any other order, an offset or expert GTP.
    if draw.random() < 0.3 and not offset and options["expert_gtp_remat_size"] == 1:
        options.update(order="tp-cp-ep-dp-pp", create_separate_param_all_gather_groups=True)
    options = {name: value for name, value in options.items() if name in keywords}
    return size + 2 * offset, offset + draw.randrange(size), options


def compare_all_gather_groups(theirs, case):
    _, _, options = case
    is_sound = options["order"] == "tp-cp-ep-dp-pp" and not options.get("rank_offset")
    # Until 0.21 they span all optimiser instances. Until then, and for experts still, they count
    # a GTP axis twice.
    sizes = [value for name, value in options.items() if name.endswith(("remat_size", "instances"))]
    if "create_all_gather_groups" in theirs and is_sound and set(sizes) <= {1, None}:
        found = ps.create_all_gather_groups(True)
        assert plain(found) == plain(theirs["create_all_gather_groups"](True)), case
        assert found[0] is not ps.get_data_parallel_group(True) or found[0].size() == 1


@on_ranks(1, backend=None, timeout=600)
def test_accessors_setters_and_collections_agree_on_random_layouts(rank):
    megatron = load_megatron()
    release = read_release(Path(megatron.__file__).parent)
    theirs = public_functions(megatron)
    served = {name: adapt_function(name, release) for name in theirs}
    check_signatures(theirs, served, release)
    collection = importlib.import_module("megatron.core.process_groups_config")
    keywords = inspect.signature(megatron.initialize_model_parallel).parameters

    # Gloo twins would wait for ranks that do not exist, and dynamic groups connect on a GPU.
    megatron.create_group = lambda ranks, **_: dist.new_group(ranks)
    dist.barrier = torch.cuda.current_device = torch.cuda.synchronize = mock.Mock()
    pristine = {name: value for name, value in vars(megatron).items() if name.isupper()}
    draw = random.Random(0)
    layouts = refused = 0
    while layouts < 120:
        world, me, options = case = random_case(draw, keywords)
        ps.destroy_model_parallel()
        # Its own teardown misses some.
        vars(megatron).update({name: copy.copy(value) for name, value in pristine.items()})
        fake_world(me, world)
        try:
            returned = megatron.initialize_model_parallel(**options)
        except (AssertionError, RuntimeError, ValueError) as error:
            if "pp-last" not in str(error):  # we allow any order with the same pipelines
                with pytest.raises(ps.ArgumentError):
                    served["initialize_model_parallel"](**options)
                    pytest.fail(f"Megatron refuses {case}: {error}")
                refused += 1
            continue
        except KeyError:  # 0.20 loses a dynamic group
            assert release.version == (0, 20) and options["gtp_remat_num_sequence_shards"] > 1
            continue
        expected = plain(returned or collection.ProcessGroupCollection.use_mpu_process_groups())
        found = served["initialize_model_parallel"](**options)
        assert plain(ps.current().process_group_collection()) == expected, case
        if release.version > (0, 16):
            assert plain(found) == (returned and expected)

        assert compare_accessors(theirs, served, case) > 120
        compare_all_gather_groups(theirs, case)
        for name in draw.sample([name for name in theirs if name.startswith("set_")], 3):
            value = draw.choice([None, 1 if "size" in name else 0])
            if "dynamic_context_parallel" in keywords and "tensor_model" in name:
                continue  # we report the real dynamic groups, whatever the TP size is set to
            for function in (theirs[name], served[name]):
                function(value)
            case = (*case, name, value)
        compare_accessors(theirs, served, case)
        layouts += 1
    assert refused > 40


def check_signatures(theirs, served, release):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(one.name, one.default) for one in found if one.kind != one.KEYWORD_ONLY]

    assert len(theirs) > 75
    for name, function in theirs.items():
        assert parameters(served[name]) == parameters(function), name
        ours = inspect.signature(getattr(ps, name)).parameters
        assert [(key, ours[key].default) for key, _ in parameters(function)] == parameters(function)
        if release.version == (0, 16):  # whose positions are ours
            assert served[name] is getattr(ps, name)
