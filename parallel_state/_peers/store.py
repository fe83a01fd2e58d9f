"""Ways to use torch's key-value store that cannot wait for ever."""

import json
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Protocol, TypeVar, cast

import torch.distributed as dist

_T = TypeVar("_T")

#: The requests that a store's server can take for polls and heartbeats, beside the job's own.
REQUESTS_PER_SECOND = 2000


class Store(Protocol):
    """The methods of `torch.distributed.Store`, of which torch's stubs lack several."""

    timeout: timedelta

    def set_timeout(self, timeout: timedelta) -> None: ...
    def get(self, key: str) -> bytes: ...
    def set(self, key: str, value: str | bytes) -> None: ...
    def multi_get(self, keys: list[str]) -> list[bytes]: ...
    def multi_set(self, keys: list[str], values: list[str]) -> None: ...
    def compare_set(self, key: str, expected: str, value: str) -> bytes: ...
    def append(self, key: str, value: str) -> None: ...
    def add(self, key: str, value: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def delete_key(self, key: str) -> bool: ...
    def clone(self) -> dist.Store: ...


def with_prefix(prefix: str, store: dist.Store) -> Store:
    """The part of `store` whose keys begin with `prefix`."""
    return cast(Store, dist.PrefixStore(prefix, store))


def within(seconds: float, function: Callable[[], _T]) -> _T:
    """Call `function`, or raise TimeoutError. A store whose host is frozen never answers."""
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not result.done():
        raise TimeoutError
    return result.result()


def poll(is_true: Callable[[], bool], seconds: float, *, pollers: int = 1) -> bool:
    """Whether `is_true` becomes true within `seconds`.

    Unlike the store's own waits, this logs nothing when it times out.

    Args:
        pollers: How many ranks may be polling at once. The more they are, the longer they pause.
    """
    start = time.monotonic()
    while not is_true():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        pause = min(0.0002 + waited / 20, 0.05) + (pollers - 1) / REQUESTS_PER_SECOND
        time.sleep(min(pause, seconds - waited))
    return True


def is_first(store: Store, key: str) -> bool:
    """Whether no rank has asked this of `key` before."""
    return store.add(key, 1) == 1


def count_in(store: Store, key: str, ranks: int, seconds: float, *, pollers: int = 1) -> bool:
    """Add this rank to a counter, and say whether that reaches `ranks` within `seconds`."""
    if store.add(key, 1) >= ranks:
        return True
    return seconds > 0 and poll(lambda: store.add(key, 0) >= ranks, seconds, pollers=pollers)


def wait_for_key(store: Store, key: str, patience: timedelta) -> bytes | None:
    """The value of `key`, or None if it is not set in time. A lost store raises."""
    usual = store.timeout
    store.set_timeout(max(patience, timedelta(milliseconds=1)))  # zero means for ever
    try:
        return store.get(key)
    except RuntimeError:
        return store.get(key) if store.check([key]) else None
    finally:
        store.set_timeout(usual)


def compress(value: object) -> bytes:
    """`value` as compressed JSON. The store's server takes at most 8 MiB in one value."""
    return zlib.compress(json.dumps(value).encode(), 1)


def decompress(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))
