"""The parts of the `plan` command. None of them imports torch."""
