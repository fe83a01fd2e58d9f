"""The `parallel-state` command."""
