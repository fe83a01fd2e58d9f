"""Importing the packages of the optional extra `transformers`, when they are first needed."""

import importlib
from typing import Any


def import_extra(module: str) -> Any:
    """A module of transformers, peft or huggingface_hub, or an error that says what to install."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        requirement = "peft" if package == "peft" else "'parallel-state[transformers]'"
        raise ModuleNotFoundError(
            f"This call needs {package}, which is not installed. Run: pip install {requirement}",
            name=package,
        ) from error
    return importlib.import_module(module)
