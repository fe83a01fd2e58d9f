"""Scripts for GPUs, which the benchmarks `dry_run` and `host` run on the null GPU."""
