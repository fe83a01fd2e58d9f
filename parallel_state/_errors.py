"""Every error the library raises. The extra bases are what callers of Megatron and Apex catch."""


class ParallelStateError(Exception):
    """The base of all our errors."""


class ArgumentError(ParallelStateError, ValueError, RuntimeError):
    """An argument or an input tensor breaks a rule."""


class LayoutError(ArgumentError):
    """The parallel sizes do not fit the world, each other or the model."""


class DamagedError(ArgumentError):
    """A checkpoint's files differ from what was saved. An earlier checkpoint may still load."""


class StateError(ParallelStateError, AssertionError, RuntimeError):
    """The call is not valid at this point of the program."""


class NotInitializedError(StateError):
    """A group was asked for that this rank does not have."""


class AgreementError(ParallelStateError, RuntimeError):
    """Ranks that must act together differ, or some did not arrive."""


class LaunchError(ParallelStateError, RuntimeError):
    """The launcher's settings make no sense, or this process cannot reach the others."""


class StorageError(ParallelStateError, OSError):
    """The file system refused a write, or failed in the middle of a read."""


class LayoutWarning(UserWarning):
    """Under this layout the program may not train as one process does, but it may also be right."""
