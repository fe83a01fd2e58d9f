"""Marks for single cases of a parametrised test."""

import pytest


def slow(*values):
    """A case for `./run test --slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)
