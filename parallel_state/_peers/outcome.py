"""The outcome of one rank's work, in a form that can travel to the other ranks as JSON."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import AgreementError, ArgumentError, DamagedError, ParallelStateError, StorageError

# Subclasses come first.
_ERROR_TYPES = (StorageError, DamagedError, ArgumentError, AgreementError, ParallelStateError)


class Outcome(NamedTuple):
    """A value, or the message and the type of an error."""

    value: Any = None
    error: str | None = None
    error_type: int = 0  # a place in `_ERROR_TYPES`

    @classmethod
    def of_error(cls, error: Exception) -> Outcome:
        if not isinstance(error, ParallelStateError):
            error = ParallelStateError(f"{type(error).__name__}: {error}")
        place = next(place for place, kind in enumerate(_ERROR_TYPES) if isinstance(error, kind))
        return cls(None, str(error), place)

    def unwrap(self, cause: Exception | None) -> Any:
        """Return the value, or raise the error. `cause` is the exception that this rank had."""
        if self.error is None:
            return self.value
        is_news = not isinstance(cause, ParallelStateError)  # ours would only say the same again
        raise _ERROR_TYPES[self.error_type](self.error) from cause if is_news else None


def attempt(function: Callable[[], object]) -> tuple[Outcome, Exception | None]:
    """Call `function`, and catch whatever it raises: the other ranks must not wait for this one."""
    try:
        return Outcome(function()), None
    except Exception as error:
        return Outcome.of_error(error), error
