import gc
import signal
import sys
import time

import pytest

from adats_jax.runtime.preemption import Preempted, stop_at_once


@pytest.mark.parametrize(
    ("number", "on_interrupt", "raised"),
    [(signal.SIGTERM, False, Preempted), (signal.SIGINT, True, Preempted), (signal.SIGINT, False, KeyboardInterrupt)],
)
def test_a_stop_that_lands_in_a_garbage_collection_is_not_lost(number, on_interrupt, raised):
    unsent = [number]

    def send_once(phase, info):
        if unsent:
            signal.raise_signal(unsent.pop())

    # A shell starts its background jobs with Ctrl-C ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(raised), stop_at_once(on_interrupt):
            gc.callbacks.append(send_once)
            gc.collect(0)
            for _ in range(500):
                time.sleep(0.01)
    finally:
        gc.callbacks.remove(send_once)
        signal.signal(signal.SIGINT, earlier)


def test_other_errors_in_finalisers_are_still_reported(monkeypatch):
    class Faulty:
        def __del__(self):
            raise ValueError

    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    with stop_at_once():
        Faulty()
    assert [one.exc_type for one in reported] == [ValueError]
    assert sys.unraisablehook == reported.append
