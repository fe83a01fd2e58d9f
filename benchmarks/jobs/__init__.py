"""Training scripts for GPUs, which `benchmarks/dry_run.py` rehearses."""
