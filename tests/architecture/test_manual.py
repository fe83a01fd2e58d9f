"""The architecture page is true of the code."""

import re

from .sources import ROOT


def test_the_files_that_it_names_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?:layers|fp8|parallel_state|scripts|tests)/[\w/.]*)`", page)
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]
