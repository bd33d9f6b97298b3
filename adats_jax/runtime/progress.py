"""Progress bars on standard error. They appear only once a wait has lasted a few seconds."""

import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

SECONDS_BEFORE_A_BAR = 2.0  # A shorter wait needs no sign of life.
_Item = TypeVar("_Item")


def with_progress(items: Iterable[_Item], description: str) -> Iterable[_Item]:
    """Setting the level of the `adats_jax` logger above INFO hides the bar, as --quiet does."""
    if logging.getLogger("adats_jax").level > logging.INFO or sys.stderr is None:
        return items
    interval = 0.2 if sys.stderr.isatty() else 10  # A log file should not get a line for every refresh.
    return tqdm(items, description, leave=False, delay=SECONDS_BEFORE_A_BAR, mininterval=interval, unit=" steps")
