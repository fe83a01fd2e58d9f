"""Reference models, written on public names alone."""

from .gpt import GPT
