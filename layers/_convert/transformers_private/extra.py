"""Importing the packages of the optional extra `transformers`, when they are first needed."""

import importlib
from typing import Any

from parallel_state._validation import major_and_minor

_OLDEST_TRANSFORMERS = (5, 27)


def import_extra(module: str) -> Any:
    """A module of transformers, peft or huggingface_hub, or an error that says what to install."""
    package = module.partition(".")[0]
    try:
        imported = importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        requirement = "peft" if package == "peft" else "'parallel-state[transformers]'"
        raise ModuleNotFoundError(
            f"This call needs {package}, which is not installed. Run: pip install {requirement}",
            name=package,
        ) from error
    if package == "transformers" and major_and_minor(imported.__version__) < _OLDEST_TRANSFORMERS:
        raise ImportError(
            f"This call needs transformers {'.'.join(map(str, _OLDEST_TRANSFORMERS))}, but "
            f"{imported.__version__} is installed. Run: pip install 'parallel-state[transformers]'",
            name=package,
        )
    return importlib.import_module(module)
