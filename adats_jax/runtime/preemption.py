"""SIGTERM and Ctrl-C: leave at once, unless the code is somewhere that wants to save first."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_RESEND_SECONDS = 0.1  # Long enough for the main thread to leave the hook, where the stop would be lost again.


class Preempted(BaseException):
    """The run was told to stop. Everything finished so far is on disk."""


@contextlib.contextmanager
def _handling(handler: Callable[[int, Any], None], on_interrupt: bool = True) -> Iterator[None]:
    signals = []
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler.
        signals.append(signal.SIGTERM)
        if on_interrupt:
            signals.append(signal.SIGINT)
    previous = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)


def _stop(number: int, frame: Any) -> None:
    raise Preempted


@contextlib.contextmanager
def _resending_lost_stops() -> Iterator[None]:
    """Send a stop signal again if its exception was dropped.

    Python drops an exception raised in a finaliser, or in a garbage collection callback such as JAX's.
    """
    report = sys.unraisablehook

    def resend(lost: "sys.UnraisableHookArgs") -> None:
        if lost.exc_type not in (Preempted, KeyboardInterrupt):
            report(lost)
            return
        number = signal.SIGTERM if lost.exc_type is Preempted else signal.SIGINT
        threading.Timer(_RESEND_SECONDS, signal.raise_signal, [number]).start()

    sys.unraisablehook = resend
    try:
        yield
    finally:
        sys.unraisablehook = report


@contextlib.contextmanager
def stop_at_once(on_interrupt: bool = True) -> Iterator[None]:
    """Raise `Preempted` as soon as SIGTERM comes; with `on_interrupt`, on Ctrl-C too."""
    with _resending_lost_stops(), _handling(_stop, on_interrupt):
        yield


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
