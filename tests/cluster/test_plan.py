import json
import re
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parallel_state import LayoutError
from parallel_state_cli._main import build_parser, main
from parallel_state_cli._plan import layout_or_suggestions
from tests.cli.commands import run

LARGE = "--world 16384 --tp 8 --pp 16 --cp 2"


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def call(flags, status=0):
        assert main(["plan", *flags.split()]) == status
        return "".join(capsys.readouterr())

    return call


def test_it_needs_no_torch(tmp_path):
    code = (
        "import sys; sys.modules['torch'] = None; from parallel_state_cli._main import main; "
        "sys.exit(main())"
    )
    shown = run(
        "plan",
        *LARGE.split(),
        "--rank",
        9,
        "--svg",
        tmp_path / "map.svg",
        command=[sys.executable, "-c", code],
    )
    assert "16,384 ranks = TP 8 x CP 2 x DP 64 x PP 16, on 2,048 nodes of 8 GPUs" in shown.stdout


def test_a_small_world_is_shown_whole(plan):
    shown = plan("--world 16 --tp 4 --pp 2")
    assert (
        re.search(r"1 +\[ 8  9 10 11\]\[12 13 14 15\] +0-1 +1\n", shown) and "warning" not in shown
    )


def test_a_large_world_fits_one_screen_and_counts_every_node(plan):
    shown = plan(f"{LARGE} --rank 5000")
    assert len(shown.splitlines()) < 40
    listed = re.findall(r"^ *(\d+) +\[.*\]", shown, re.MULTILINE)
    skipped = [int(number.replace(",", "")) for number in re.findall(r"([\d,]+) more nodes", shown)]
    assert "625" in listed and len(listed) + sum(skipped) == 2048
    assert re.search(r"pp +4 +16 +16 +904-16264 step 1024", shown)


def test_json_gives_one_ranks_groups(plan):
    found = json.loads(plan("--world 16 --tp 2 --pp 4 --rank 13 --json"))
    assert (found["dp"], found["node"], found["gpu"], found["warnings"]) == (2, 1, 5, [])
    expected = {
        "tp": [12, 13],
        "dp": [13, 15],
        "pp": [1, 5, 9, 13],
        "embedding": [1, 13],
        "amax": [12, 13, 14, 15],
    }
    assert expected.items() <= found["groups"].items()


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--world 32 --tp 16", "TP crosses nodes in 2 of 2 groups"),
        ("--world 24 --tp 6", "TP crosses nodes in 2 of 4 groups"),
        ("--world 16 --tp 2 --order dp-tp", "Put tp first in --order"),
        ("--world 16 --tp 2 --etp 16", "ETP crosses nodes"),
        ("--world 12 --tp 4", "The last node has 4 idle GPUs"),
    ],
)
def test_it_warns_of_a_poor_placement(plan, flags, warning):
    (found,) = json.loads(plan(f"{flags} --json"))["warnings"]
    assert warning in found and "warning: " in plan(flags)


def test_it_suggests_the_nearest_sizes(plan):
    shown = plan("--world 64 --tp 8 --pp 3", status=2)
    assert "64 ranks are not a multiple of TP 8 x PP 3 = 24" in shown
    expected = ["48 --tp 8 --pp 3", "72 --tp 8 --pp 3", "64 --tp 8 --pp 4", "64 --tp 8 --pp 2"]
    assert re.findall("--world (.*)", shown)[:4] == expected


PARSER = build_parser()


@settings(max_examples=60)
@given(
    st.integers(1, 200),
    st.dictionaries(st.sampled_from(["tp", "pp", "cp", "dp", "ep", "etp"]), st.integers(1, 9)),
)
def test_every_suggestion_fits(world, sizes):
    def layout(words):
        flags = PARSER.parse_args(["plan", *words])
        return layout_or_suggestions(flags, flags.world)

    try:
        found = [
            layout([f"--world={world}", *(f"--{axis}={size}" for axis, size in sizes.items())])
        ]
    except LayoutError as error:
        found = [layout(line.split()) for line in str(error).splitlines()[1:]]
    assert world in [layout.world_size for layout in found]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--rank 8", "Use 0 to 7"), ("--svg /no/such/map.svg", "cannot be written")],
)
def test_bad_flags_are_refused(plan, flags, message):
    assert message in plan(f"--world 8 {flags}", status=2)


@pytest.mark.parametrize("world", [32, 16384])
def test_the_picture_has_every_gpu_inside_its_frame(plan, tmp_path, world):
    plan(f"--world {world} --tp 8 --pp 2 --rank 3 --svg {tmp_path}/map.svg")
    picture = ElementTree.parse(tmp_path / "map.svg").getroot()
    cells = [cell for cell in picture.iterfind("{*}g/{*}rect") if cell.get("fill") != "none"]
    corners = {(int(cell.get("x")), int(cell.get("y"))) for cell in cells}
    width, height = int(picture.get("width")), int(picture.get("height"))
    assert (
        len(corners) == world
        and all(0 < x < width and 0 < y < height for x, y in corners)
        and height < 1500
    )
    fills = [cell.get("fill") for cell in cells]
    assert [rank for rank, fill in enumerate(fills) if fill == fills[0]] == [0, 1, 2, 4, 5, 6, 7]
