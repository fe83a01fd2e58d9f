"""The releases of torch that the tests cover."""

from .._validation import major_and_minor

OLDEST_TESTED = (2, 11)
NEWEST_TESTED = (2, 16)


def why_untested(version: str) -> str | None:
    """The warning for a torch `version` that the tests do not cover, or None if they do."""
    release = major_and_minor(version)
    if release < OLDEST_TESTED:
        fix = "Upgrade it."
    elif release > NEWEST_TESTED:
        fix = "Check your layout on it with `parallel-state verify`."
    else:
        return None
    tested = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_TESTED, NEWEST_TESTED))
    return f"torch {version} is untested: this release is tested on {tested}. {fix}"
