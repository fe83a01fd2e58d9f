"""Options for each group.

Without a GPU, Gloo runs the groups and a stand-in records what NCCL would be given.
"""

import importlib.util
import operator
import os
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import parallel_state as ps
from parallel_state._groups import tuning as _tuning
from parallel_state._topology import options as _options
from parallel_state._topology.nccl_config import GROUPS, read_config
from parallel_state.compat import apex
from tests.core.test_against_megatron import load_megatron
from tests.core.test_groups import EVERY_OPTION, check_every_role
from tests.ranks import fake_world, on_ranks

FILE = (
    "# größer\ndp:\n  min_ctas: 2\n  max_ctas: 8\npp:\n  net_name: Socket\n  "
    "is_high_priority_stream: true\n"
)
READ = {
    "dp": {"min_ctas": 2, "max_ctas": 8},
    "pp": {"net_name": "Socket", "is_high_priority_stream": True},
}
NCCL_FIELDS = ("cga_cluster_size", "min_ctas", "max_ctas", "net_name", "collnet_enable")


class RecordedOptions:
    def __init__(self, is_high_priority_stream=False):
        self.is_high_priority_stream, self.config = (
            is_high_priority_stream,
            SimpleNamespace(**dict.fromkeys(NCCL_FIELDS)),
        )


def asked(options):
    values = (
        {}
        if options is None
        else {**vars(options.config), "urgent": options.is_high_priority_stream}
    )
    return {key: value for key, value in values.items() if value}


def pretend_nccl():
    """Gives a dictionary, which fills with the options of each new group."""
    seen, real = {}, dist.new_group

    def new_group(ranks, timeout, backend, pg_options, **more):
        group = real(ranks, timeout, backend, **more)
        seen[group] = asked(pg_options)
        return group

    dist.ProcessGroupNCCL, dist.new_group = SimpleNamespace(Options=RecordedOptions), new_group
    dist.get_backend_config = lambda group=None: "cuda:nccl"
    return seen


def nested(innermost, level):
    """YAML of twelve levels, each of which names the one below nine times."""
    text = innermost
    for depth in range(12):
        text = level.format(f"&a{depth} {text}" + f", *a{depth}" * 8)
    return text


@pytest.fixture
def path(tmp_path):
    (tmp_path / "nccl.yaml").write_text(FILE, encoding="utf-8")
    return tmp_path / "nccl.yaml"


@pytest.mark.parametrize(
    "data",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r").encode(),
        FILE.encode("utf-16"),
        FILE.replace("8", '"08"').replace("2", "2.0").replace("true", "Yes").encode(),
        f"---\n{FILE}\n...\n".encode(),
        b'{"dp": {"min_ctas": 2, "max_ctas": 8}, '
        b'"pp": {"net_name": "SOCKET", "is_high_priority_stream": 1}}',
        b"base: &base\n  max_ctas: 8\n  min_ctas: 4\n"
        + FILE.replace("max_ctas: 8", "<<: *base").encode(),
    ],
)
def test_the_file_is_read_however_it_was_saved(path, data):
    path.write_bytes(data)
    assert read_config(path) == READ


@pytest.mark.parametrize(
    ("text", "expected"), [("", {}), ("# nothing\n", {}), ("tp:\n#  max_ctas: 4\n", {"tp": {}})]
)
def test_options_may_be_commented_out(path, text, expected):
    path.write_text(text)
    assert read_config(path) == expected


def test_a_file_in_another_encoding_is_refused_with_its_line(path):
    path.write_bytes(f"tp:\n{FILE}".encode("cp1252"))
    with pytest.raises(ps.ArgumentError, match="line 2: .* 0xf6 .* Save the file as plain UTF-8"):
        read_config(path)


def test_a_group_may_merge_on_several_lines(path):
    path.write_text(
        "a: &a {max_ctas: 8}\nb: &b {max_ctas: 8, min_ctas: 2}\ndp:\n  <<: *a\n  <<: *b\n"
    )
    assert read_config(path) == {"dp": READ["dp"]}


def test_a_groups_own_option_wins_and_then_the_first_merge(path):
    path.write_text(
        "tp: &tp {max_ctas: 9, min_ctas: 1}\n"
        "cp: &cp {<<: *tp, min_ctas: 2}\n"
        "pp: &pp {<<: *tp, max_ctas: 7, cga_cluster_size: 3}\n"
        "dp: {<<: [*cp, *pp]}\n"
        "ep: {<<: [*pp, *cp], cga_cluster_size: 4}\n"
    )
    groups = read_config(path)
    # Releases of PyYAML differ on an option that is merged in twice over. Megatron gets theirs.
    assert groups == pytest.importorskip("yaml").safe_load(path.read_text())
    assert (groups["dp"]["min_ctas"], groups["dp"]["cga_cluster_size"]) == (2, 3)
    assert (groups["ep"]["max_ctas"], groups["ep"]["cga_cluster_size"]) == (7, 4)


@pytest.mark.parametrize(
    ("retired", "successor"),
    [
        ("tp_exp", "tp_ep_mp"),
        ("exp", "ep"),
        ("dp_modulo_exp", "ep_dp"),
        ("dp_modulo_exp_cp", "ep_dp"),
    ],
)
def test_a_retired_name_is_skipped_as_in_megatron_with_a_warning(path, retired, successor):
    path.write_text(f"{FILE}{retired}:\n  max_ctas: 4\n", encoding="utf-8")
    with pytest.warns(RuntimeWarning, match=f"'{retired}' have no effect.* to '{successor}'"):
        assert read_config(path) == READ


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "dp:\n  max_cta: 8",
            "line 2: dp has the unknown option 'max_cta'. Did you mean 'max_ctas'",
        ),
        (
            "tp:\ndp-cp:\n  max_ctas: 8",
            "line 2: there is no group called 'dp-cp'. Did you mean 'dp_cp'",
        ),
        ("tp: &a\n  max_ctas: 8\ndq: *a", "line 3: there is no group called 'dq'"),
        ("tp:\n  <<: &a {max_ctas: 8}\ndq: *a", "line 3: there is no group called 'dq'"),
        ("dp:\nmax_ctas: 8", "Indent it under a group"),
        ("dp:\n  max_ctas:8", "line 1: expected 'name: value' lines"),
        ("dp:\n  - max_ctas: 8", "found a list"),
        ("dp:\n  max_ctas: 0", "Write a whole number from 1 up"),
        ("dp:\n  max_ctas:", "max_ctas: None, which is not valid"),
        ("dp:\n  cga_cluster_size: 16", "from 0 to 8"),
        ("dp:\n  net_name: eth", "Write IB or Socket"),
        ("dp:\n  min_ctas: 9\n  max_ctas: 8", "min_ctas: 9 above max_ctas: 8"),
        ("dp:\n  max_ctas: 8\ndp:\n  min_ctas: 1", "line 3: 'dp' is given again, after line 1"),
        ("dp:\n---\ntp:\n", "line 2: .*found another document"),
        ("dp: {max_ctas: 8", "this is not YAML"),
        ("dp: &a\n  <<: *a", "line 1: with its aliases expanded"),
        pytest.param(
            f"dp:\n  max_ctas: {nested('[x]', '[{}]')}",
            "line 1: with its aliases expanded",
            id="value",
        ),
        pytest.param(f"? {nested('[x]', '[{}]')}\n: 1", "expected a name before ':'", id="key"),
        pytest.param(
            f"tp:\ndp: {nested('{max_ctas: 8}', '{{<<: [{}]}}')}",
            "line 2: with its aliases expanded",
            id="merges",
        ),
        ("dp:\n  max_ctas: [8]", r"line 2: dp has max_ctas: \[8\], which is not valid"),
        ("dp:\n  max_ctas: 8\n  max_ctas: 4", "line 3: 'max_ctas' is given again, after line 2"),
        ("dp:\n\tmax_ctas: 8", r"line 2: .*found character '\\t'.* by spaces"),
        ("dp:\n  net_name: \u201cIB\u201d", "line 2: dp has net_name: '\u201cIB\u201d'"),
        ("dp:\n  min_ctas:\xa02\n  max_ctas: 8", "line 3: .*has a no-break space"),
        ("dp:\n  max_ctas: 2026-13-01", "month must be in"),
        pytest.param("[" * 600, "is not YAML text", id="deep"),
        pytest.param("#" * 70000, "may have 64 KiB", id="long"),
        ("\0\1", "is not YAML text"),
    ],
)
def test_a_mistake_is_named_with_its_line(path, text, message):
    path.write_text(text, encoding="utf-8")
    with pytest.raises(ps.ArgumentError, match=f"nccl.yaml.*{message}"):
        read_config(path)


@on_ranks(1, backend=None)
def test_each_group_gets_the_options_that_megatron_gives_it(rank, path):
    megatron, layout = (
        load_megatron(),
        {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2},
    )
    known = [group for group in GROUPS if "gtp" not in group]
    path.write_text(
        "".join(f"{group}:\n  max_ctas: {number}\n" for number, group in enumerate(known, 1))
    )
    options = {
        **layout,
        **EVERY_OPTION,
        "nccl_communicator_config_path": path,
        "high_priority_stream_groups": ["ep"],
    }
    fake_world(0, 32)
    seen = pretend_nccl()
    megatron.create_group = lambda ranks, pg_options=None, **_: dist.new_group(
        ranks, None, None, pg_options
    )
    megatron.initialize_model_parallel(**options)
    theirs = {tuple(sorted(found.items())) for found in seen.values()}
    seen_by_megatron = dict(seen)
    seen.clear()
    context = ps.initialize_model_parallel(**options)
    assert {tuple(sorted(found.items())) for found in seen.values()} == theirs
    getters = [
        name for name in vars(megatron) if name.startswith("get_") and name.endswith("_group")
    ]
    for name in getters:
        assert seen[getattr(ps, name)()] == seen_by_megatron[getattr(megatron, name)()], name
    assert len(getters) > 15
    with_gtp = ps.ParallelContext.offline(ps.Layout(2, gtp=2, egtp=2), 0)
    roles = [*context._table.roles.values(), *with_gtp._table.roles.values()]
    assert {role.megatron_name for role in roles} == {None, *GROUPS}
    for group in ("dp", "pp", "tp"):
        assert asked(ps.get_nccl_options(group, READ)) == asked(
            megatron.get_nccl_options(group, READ)
        )
    # Or NCCL would refuse it.
    assert asked(ps.get_nccl_options("tp", {"tp": {"min_ctas": 4}}))["max_ctas"] == 64


@on_ranks(4)
def test_options_reach_unshared_groups_and_survive_a_rebuild(rank, path):
    os.environ["NUM_GPUS_PER_IB_BLOCK"] = "2"
    seen, before = pretend_nccl(), dict(os.environ)
    copy = path.with_name(f"copy{rank}")  # the content counts, and not the path or the spelling
    copy.write_text(FILE.replace("Socket", ["Socket", "socket"][rank % 2]), encoding="utf-8")
    context = ps.initialize_model_parallel(
        2, nccl_communicator_config_path=copy, use_sharp=True, high_priority_stream_groups=["tp_cp"]
    )
    copy.unlink()
    for _ in range(2):
        assert seen[context.group("dp")] == {"min_ctas": 2, "max_ctas": 8, "net_name": "Socket"}
        assert seen[context.group("dp_cp")] == {"collnet_enable": 1, "net_name": "Socket"}
        assert seen[context.group("edp")] == seen[context.group("amax")] == {"net_name": "Socket"}
        assert seen[context.group("pp")] == {"net_name": "Socket", "urgent": True}
        assert seen[context.group("tp_cp")] == {"net_name": "IB", "urgent": True}
        assert seen[context.group("tp")] == {"net_name": "IB"} and context.group(
            "tp"
        ) is context.group("etp")
        assert os.environ == before
        check_every_role(context)
        context.release()
        seen.clear()
        context.restore()


@on_ranks(1, backend=None)
def test_every_nccl_group_gets_ib_inside_a_block_and_sockets_across(rank):
    fake_world(13, 16)
    os.environ["NUM_GPUS_PER_IB_BLOCK"] = "8"
    seen = pretend_nccl()
    context = apex.initialize_model_parallel(2, 4)
    networks = {name: seen[context.group(name)]["net_name"] for name in context.roles}
    assert networks == {
        name: "IB" if min(context.members(name)) >= 8 else "Socket" for name in context.roles
    }
    assert (networks["amax"], networks["pp"]) == ("IB", "Socket") and "NCCL_NET" not in os.environ


@on_ranks(1, backend=None)
def test_sharp_can_serve_the_group_between_optimizer_instances(rank):
    fake_world(0, 4)
    seen = pretend_nccl()
    context = ps.initialize_model_parallel(
        use_sharp=True, sharp_enabled_group="dp_replica", num_distributed_optimizer_instances=2
    )
    assert [name for name in context.roles if seen[context.group(name)]] == [
        "inter_edp",
        "inter_dp_cp",
    ]


@on_ranks(2)
def test_ranks_with_another_file_are_named(rank, path):
    other = path.with_name(f"other{rank}")
    other.write_text(f"tp:\n  max_ctas: {4 + rank}\n")
    warnings.simplefilter("ignore")
    with pytest.raises(
        ps.AgreementError, match=r"\[tp.max_ctas=4\] on rank 0; \[tp.max_ctas=5\] on rank 1"
    ):
        ps.initialize_model_parallel(nccl_communicator_config_path=other)
    with pytest.raises(
        [ps.AgreementError, ps.ArgumentError][rank], match="cannot be read: No such file"
    ):
        ps.initialize_model_parallel(
            nccl_communicator_config_path=[path, path.with_name("absent")][rank]
        )


@on_ranks(1)
def test_the_warning_of_unused_options_points_at_the_caller(rank, path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        ps.create_context(ps.Layout(1), nccl_communicator_config_path=path)
        ps.initialize_model_parallel(nccl_communicator_config_path=path)
    here = (lambda: None).__code__.co_filename
    assert [warning.filename for warning in caught] == [here, here]


@on_ranks(1)
def test_options_that_cannot_take_effect_are_never_dropped_in_silence(rank, path):
    with pytest.warns(RuntimeWarning, match="The NCCL options of dp, pp have no effect"):
        ps.create_context(ps.Layout(1), nccl_communicator_config_path=path)
    pretend_nccl()
    _options._torch_has = lambda backend: True
    for variables, options, message in [
        ({}, {"high_priority_stream_groups": ["edp"]}, "Did you mean 'ep_dp'"),
        ({}, {"high_priority_stream_groups": "dp"}, r"Pass \['dp'\]"),
        ({}, {"sharp_enabled_group": "dp"}, "needs use_sharp=True"),
        ({}, {"use_sharp": True, "sharp_enabled_group": "dp_replica"}, "there is only one"),
        ({"NCCL_COLLNET_ENABLE": "0"}, {"use_sharp": True}, "Unset NCCL_COLLNET_ENABLE"),
        (
            {"NCCL_NET": "IB"},
            {"nccl_communicator_config_path": path},
            "'pp' group asks for net_name=Socket",
        ),
        ({"NUM_GPUS_PER_IB_BLOCK": "eight"}, {}, "NUM_GPUS_PER_IB_BLOCK='eight' is not valid"),
        (
            {"CUDA_DEVICE_MAX_CONNECTIONS": "1"},
            {"pipeline_model_parallel_comm_backend": "ucc"},
            "cannot overlap",
        ),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ps.ArgumentError, match=message):
            for name, value in variables.items():
                patch.setenv(name, value)
            ps.initialize_model_parallel(**options)
    os.environ["NCCL_MAX_CTAS"] = "32"
    with pytest.warns(RuntimeWarning, match="NCCL applies NCCL_MAX_CTAS=32"):
        ps.initialize_model_parallel(nccl_communicator_config_path=path)


@on_ranks(1, backend=None)
def test_ucc_has_its_environment_for_as_long_as_its_group_lives(rank):
    fake_world(0, 2)
    _options._torch_has = lambda backend: True
    os.environ["UCX_TLS"] = "tcp"
    before = dict(os.environ)
    ps.initialize_model_parallel(1, 2, pipeline_model_parallel_comm_backend="ucc")
    assert os.environ == {**_tuning.UCC_ENVIRONMENT, **before} != before
    ps.destroy_model_parallel()
    assert os.environ == before


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("yaml") is None, reason="needs PyYAML")
@on_ranks(2, backend="nccl")
def test_nccl_takes_the_options(rank, path):
    group = ps.initialize_model_parallel(nccl_communicator_config_path=path, use_sharp=True).group(
        "dp"
    )
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total, group=group)
    most_ctas = operator.attrgetter("options.config.max_ctas")  # cloudpickle trips over `.config`
    assert total.item() == 2 and most_ctas(group._get_backend(total.device)) == 8
