"""Checking a layout against one process."""
