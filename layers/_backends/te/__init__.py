"""Transformer Engine's kernels as a back end. Importing this package imports TE."""

from .backend import TeBackend
