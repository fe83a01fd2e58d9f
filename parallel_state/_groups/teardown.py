"""Callbacks that free what depends on the groups, before `destroy_model_parallel` ends those."""

import enum
from collections.abc import Callable

from .._errors import ArgumentError
from .._validation import one_of


class TeardownStage(enum.IntEnum):
    """The stages of `destroy_model_parallel`, in their order. The groups exist throughout.

    Attributes:
        VALIDATE: A callback raises here if the teardown must not begin.
        RELEASE_COMMUNICATION: For buffers and contexts that use a communicator.
        RELEASE_CUDA_GRAPHS: For graphs that have captured one.
        RESET_STATE: For whatever else remembers a group.
    """

    VALIDATE = 0
    RELEASE_COMMUNICATION = 1
    RELEASE_CUDA_GRAPHS = 2
    RESET_STATE = 3


teardown_callbacks: dict[TeardownStage, list[Callable[[], None]]] = {
    stage: [] for stage in TeardownStage
}


def register_model_parallel_teardown(stage: TeardownStage, callback: Callable[[], None]) -> None:
    """Have every `destroy_model_parallel` call a function, even with nothing to destroy.

    Args:
        stage: When it runs. Within a stage, the callback that was registered last runs first.
        callback: It takes no argument. Registering it again changes nothing.
    """
    registered = teardown_callbacks[one_of("stage", stage, TeardownStage)]
    if not callable(callback):
        raise ArgumentError(f"callback={callback!r} is not valid. Pass a function of no arguments.")
    if callback not in registered:
        registered.append(callback)


def run_teardown_callbacks() -> None:
    """Run the callbacks stage by stage, and raise the first error.

    After validation, an error waits until all have run: other ranks may wait for this one in them.
    """
    validation, *releases = (teardown_callbacks[stage][::-1] for stage in TeardownStage)
    for validate in validation:
        validate()
    errors = []
    for stage in releases:
        for release in stage:
            try:
                release()
            except Exception as error:
                errors.append(error)
    if errors:
        raise errors[0]
