"""The `parallel_state` logger, on which the library says what it has chosen, at the level INFO."""

import functools
import logging

logger = logging.getLogger("parallel_state")


@functools.cache
def log_once(message: str) -> None:
    """Log a choice that is made again for every layer or call, such as a fallback."""
    logger.info(message)
