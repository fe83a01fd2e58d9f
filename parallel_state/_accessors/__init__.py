"""Megatron's accessors and setters, as look-ups in the current context."""
