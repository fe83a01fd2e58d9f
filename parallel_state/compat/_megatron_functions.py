"""Our functions, adapted to the signatures, results and meanings of one release of Megatron."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from .. import _api
from .._accessors import joined_ranks
from .._errors import ArgumentError, StateError
from .._groups import state
from .._topology import DEFAULT_ORDER, with_word
from ._megatron_release import Release

_Function = Callable[..., object]


def adapt_function(name: str, release: Release) -> _Function:
    """Our function `name`, with the signature and the meaning that it has in `release`."""
    theirs = release.functions[name]
    ours = getattr(_api, name, None)
    if ours is None:
        return _unsupported_function(name, release)
    meant = _with_meaning_of(release, name, ours)
    parameters = inspect.signature(ours).parameters
    positional = [one.name for one in parameters.values() if one.kind is not one.KEYWORD_ONLY]
    if meant is ours and positional == list(theirs.parameters):
        return ours

    names = tuple(theirs.parameters)
    unknown = {key: one.default for key, one in theirs.parameters.items() if key not in parameters}

    @functools.wraps(ours)
    def adapted(*args: object, **kwargs: object) -> object:
        if len(args) > len(names):
            raise TypeError(f"{name}() takes {len(names)} arguments in {release}, not {len(args)}.")
        given = dict(**dict(zip(names, args, strict=False)), **kwargs)  # which refuses repeats
        for key, default in unknown.items():
            if (value := given.pop(key, default)) != default:
                raise ArgumentError(
                    f"This copy of {release} passes {key}={value!r} to parallel_state.{name}(), "
                    "which the stand-in does not take. Use an official release, or leave "
                    "install_as_megatron() out."
                )
        return meant(**given)

    adapted.__signature__ = theirs  # type: ignore[attr-defined]
    return adapted


def _with_meaning_of(release: Release, name: str, ours: _Function) -> _Function:
    if name == "initialize_model_parallel" and release.version >= (0, 17):
        return functools.partial(_initialize, release.version)
    if name == "get_all_ranks" and release.version >= (0, 19):
        return lambda: joined_ranks(with_gtp=True)
    # Megatron asks for these where there may be no groups, and takes 0 to mean that.
    role = "egtp" if name.startswith("get_expert") else "gtp"
    if name.endswith("gtp_weight_remat_world_size"):
        return lambda: state.sizes.get(role, 0)
    if name.endswith("gtp_weight_remat_rank"):
        return lambda: state.ranks.get(role, 0)
    return ours


def _initialize(version: tuple[int, int], **arguments: Any) -> object:
    if version == (0, 19) and arguments.get("gtp_remat_size", 1) != 1:
        # Its GTP axis follows TP. Later releases have it after CP.
        words = str(arguments.get("order", DEFAULT_ORDER)).split("-")
        if "gtp_remat" not in words:
            arguments["order"] = "-".join(with_word(words, "gtp", after="tp"))
    is_hybrid = arguments.get("hybrid_context_parallel")
    if version == (0, 20) and is_hybrid and not arguments.get("dynamic_context_parallel"):
        arguments.update(hybrid_context_parallel=False, dynamic_context_parallel=True)
    context = _api.initialize_model_parallel(**arguments)
    if version < (0, 21) or context is None:
        return None
    return context.process_group_collection()


def _unsupported_function(name: str, release: Release) -> _Function:
    """A function that raises only when called. A fork may import some that a job never calls."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise StateError(
            f"This copy of {release} calls parallel_state.{name}(), which the stand-in does not "
            "have. Use an official release, or leave install_as_megatron() out."
        )

    refuse.__name__ = name
    return refuse
