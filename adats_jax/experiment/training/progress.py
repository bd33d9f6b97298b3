"""A progress bar with the time left, shown by the leader."""

import sys
from typing import Any

from tqdm import tqdm

from adats_jax.experiment.training import cluster


def progress_bar(items: Any = None, **options: Any) -> tqdm:
    interval = 0.5 if sys.stderr.isatty() else 30  # A log file should not get a line for every refresh.
    hidden = not cluster.is_leader() or (items is not None and len(items) == 0)
    return tqdm(items, mininterval=interval, maxinterval=60, miniters=1, disable=hidden, **options)
