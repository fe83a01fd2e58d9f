"""The manual's examples run and print what it says, and its links lead somewhere."""

import io
import os
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

from tests.cluster.jobs import pose_as_rank
from tests.ranks import run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(
    r'^```python\n(.*?)^```\n(?:\n```text title="Output"\n(.*?)^```)?', re.DOTALL | re.MULTILINE
)
EXAMPLES = [
    pytest.param(code, output, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, (code, output) in enumerate(EXAMPLE.findall(page.read_text()))
]


def ranks_of(code):
    """None for an example that needs no launcher."""
    found = re.match(r"# ranks: (\d+)", code)
    return found and int(found[1])


def run_example(rank, code, folder, port):
    os.chdir(folder)
    torch.manual_seed(1000 + rank)  # as under a launcher, where forked ranks would share a state
    if port is not None and ranks_of(code):
        pose_as_rank(rank, ranks_of(code), port)
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(code, "example", "exec"), {"__name__": "__main__"})
    return printed.getvalue()


def words_and_decimals(text):
    parts = re.split(r"(\d+\.\d+)", text)
    return parts[::2], [float(number) for number in parts[1::2]]


@pytest.mark.parametrize(("code", "output"), EXAMPLES)
def test_an_example_runs_and_prints_its_output(code, output, tmp_path):
    backend = ranks_of(code) and "gloo"
    printed = run_ranks(ranks_of(code) or 1, run_example, code, tmp_path, None, backend=backend)
    if output:
        words, decimals = words_and_decimals(output)
        # Another CPU's last bits may round another way in FP8.
        close = pytest.approx(decimals, rel=0.02 if "fp8" in code else 0.001, abs=0.0015)
        assert words_and_decimals("".join(printed)) == (words, close)


@pytest.mark.gpu(only="null")
@pytest.mark.parametrize(("code", "output"), EXAMPLES)
def test_an_example_runs_on_a_host_with_gpus(code, output, tmp_path, port):
    """There `init_distributed()` chooses NCCL, which takes no tensor on a CPU."""
    run_ranks(ranks_of(code) or 1, run_example, code, tmp_path, port, backend=None)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem
)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
