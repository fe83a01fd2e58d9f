"""Reading environment variables. An empty one counts as unset."""

from collections.abc import Mapping

from .._errors import LaunchError


def first_set(environ: Mapping[str, str], *variables: str) -> str | None:
    return next((variable for variable in variables if environ.get(variable)), None)


def read_number(environ: Mapping[str, str], variable: str, allowed: range) -> int:
    number = _as_number(environ[variable])
    if number is None or number not in allowed:
        raise LaunchError(
            f"{variable}={environ[variable]!r} is not valid: it must be a whole number from "
            f"{allowed[0]} to {allowed[-1]}. Correct it, or unset it and let the launcher set it."
        )
    return number


def number_or_zero(environ: Mapping[str, str], variable: str) -> int:
    """The number in `variable`, or 0. It is only a hint, and may belong to another program."""
    return _as_number(environ.get(variable, "")) or 0


def _as_number(text: str) -> int | None:
    try:
        return int(text) if text.strip().isdecimal() else None
    except ValueError:  # more digits than Python converts
        return None
