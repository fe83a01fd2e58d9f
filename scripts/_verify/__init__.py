"""The parts of the `verify` command: for a user's script, and for the reference GPT."""

from .reference_gpt import verify_reference_gpt
from .user_script import ScriptRun, verify_script
