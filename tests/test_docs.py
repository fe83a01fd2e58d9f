"""The manual's examples run, and its links lead somewhere."""

import os
import re
from pathlib import Path

import pytest
import torch

from tests.cluster.jobs import pose_as_rank
from tests.ranks import run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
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
    exec(compile(code, "example", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path):
    backend = ranks_of(code) and "gloo"
    run_ranks(ranks_of(code) or 1, run_example, code, tmp_path, None, backend=backend)


@pytest.mark.gpu(only="null")
@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_on_a_host_with_gpus(code, tmp_path, port):
    """There `init_distributed()` chooses NCCL, which takes no tensor on a CPU."""
    run_ranks(ranks_of(code) or 1, run_example, code, tmp_path, port, backend=None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
    assert page.stem == "README" or f"(docs/{page.name})" in PAGES[0].read_text()
