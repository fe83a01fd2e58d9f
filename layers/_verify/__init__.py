"""Checking a layout against one process."""

from .run import verify

__all__ = ["verify"]
