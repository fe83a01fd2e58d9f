"""The parts of the `doctor` command."""
