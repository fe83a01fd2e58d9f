"""Moving a live model's state from one layout to another, with no files."""

from .reshard import reshard
