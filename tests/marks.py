"""Marks for single cases of a parametrised test."""

import pytest


def slow(*values):
    """A case that CI leaves to `./run matrix`."""
    return pytest.param(*values, marks=pytest.mark.slow)
