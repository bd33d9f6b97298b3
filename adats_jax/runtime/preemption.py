"""SIGTERM and Ctrl-C: leave at once, unless the code is somewhere that wants to save first."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Preempted(BaseException):
    """The run was told to stop. Everything finished so far is on disk."""


@contextlib.contextmanager
def _handling(handler: Callable[[int, Any], None], on_interrupt: bool = True) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    signals = [signal.SIGTERM, *[signal.SIGINT] * on_interrupt] if is_main else []
    previous = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)


def _stop(number: int, frame: Any) -> None:
    raise Preempted


def stop_at_once(on_interrupt: bool = True) -> contextlib.AbstractContextManager[None]:
    return _handling(_stop, on_interrupt)


@contextlib.contextmanager
def stop_when_safe() -> Iterator[threading.Event]:
    """Yields an event that is set when a stop was asked for. A second Ctrl-C stops at once."""
    requested = threading.Event()

    def note(number: int, frame: Any) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise Preempted
        requested.set()

    with _handling(note):
        yield requested
    if requested.is_set():
        raise Preempted
