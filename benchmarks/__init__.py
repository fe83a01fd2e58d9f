"""Benchmarks: each a ratio to a peer in the same run."""

# What a table shows in place of the time of a contender whose result is wrong.
WRONG = "**not timed**"
