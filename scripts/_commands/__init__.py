"""One module for each command.

A module's docstring is its help. It has `add_arguments(parser)` and `run(flags) -> status`, and
imports torch only inside `run`.
"""
