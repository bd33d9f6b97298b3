"""Preparing work on other threads."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_AHEAD = 4  # Enough to hide one slow item, and it bounds the memory.
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_background(function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
    """Start `function(*arguments)` on a thread of its own."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def prefetched(
    make: Callable[[_Item], _Result], items: Iterable[_Item], threads: int = 1, most_ahead: int = _AHEAD
) -> Iterator[_Result]:
    """`map`, running a few items ahead."""
    with ThreadPoolExecutor(threads) as pool:
        ahead: collections.deque[Future[_Result]] = collections.deque()
        for item in items:
            ahead.append(pool.submit(make, item))
            if len(ahead) > most_ahead:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
