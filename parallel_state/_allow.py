"""`allow`: turning off checks, for a program that means to differ from one process."""

from collections import Counter

from ._validation import one_of

#: If the audit finds several faults, it names the earliest of these, which may cause the others.
CHECKS = (
    "wrapper",
    "optimizer",
    "scaler",
    "ties",
    "settings",
    "equal_shards",
    "rescaling",
    "inputs",
    "gradients",
    "weights",
    "buffers",
    "positions",
    "state_dicts",
    "conversion",
)

_allowed: Counter[str] = Counter()  # how many calls of `allow` are in force for each check


class allow:
    """Turn checks off in this process: from now on, or until the end of a `with` block.

    Each check raises when a program would train another model than one process does. Its error
    gives its name. Call this on every rank.

    A few right programs cannot be told from a fault, and need it:

    | A program that | Allows |
    |---|---|
    | Steps torch's optimiser on unsummed gradients, then averages the weights | `gradients` |
    | Clips gradients that it has yet to sum, if only to measure their norm | `gradients` |
    | Clips or scales a module alone, when that is a whole pipeline stage | `rescaling` |
    | Copies the same values into each shard of a matrix by hand | `equal_shards` |
    | Passes random inputs and targets that a pipeline stage does not read | `inputs` |
    | Keeps a rank's own counter or average inside the model | `buffers` or `weights` |

    Example:
        parallel_state.allow("gradients", "weights")  # replicas take local steps, on purpose

    Args:
        checks: The names of the checks. An unknown name is an error, which lists them all.
    """

    def __init__(self, *checks: str) -> None:
        self._checks = [one_of("check", check, CHECKS) for check in checks]
        self._is_in_force = False
        self.__enter__()

    def __enter__(self) -> None:
        if not self._is_in_force:
            _allowed.update(self._checks)
        self._is_in_force = True

    def __exit__(self, *_: object) -> None:
        if self._is_in_force:
            _allowed.subtract(self._checks)
        self._is_in_force = False


def is_allowed(check: str) -> bool:
    """Whether the user has turned `check` off."""
    return _allowed[check] > 0


def how_to_allow(check: str) -> str:
    """The last sentence of a check's error, which says how to turn the check off."""
    return f'If this is meant, call parallel_state.allow("{check}").'
