"""The manual's examples run, and its links lead somewhere."""

import os
import re
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path):
    def body(rank):
        os.chdir(tmp_path)
        exec(compile(code, "example", "exec"), {"__name__": "__main__"})

    ranks = re.match(r"# ranks: (\d+)", code)
    run_ranks(int(ranks[1]) if ranks else 1, body, backend="gloo" if ranks else None)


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
