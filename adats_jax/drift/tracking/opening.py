"""Starting a tracker, or opening one, with its arguments checked."""

import numbers
from pathlib import Path

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.drift.tracking.ledger import STORE_FILE, Ledger, NewStore, no_tracker, stored_bytes
from adats_jax.drift.tracking.storage.store import Targets, Timing, check_timing
from adats_jax.errors import InputError, check_whole_number
from adats_jax.limits import MAX_COUNT


def _checked(timing: Timing) -> Timing:
    expire_after, settles_after = timing
    if expire_after is not None:
        expire_after = check_whole_number(expire_after, "expire_after", 1, MAX_COUNT)
    if settles_after is not None:
        settles_after = check_whole_number(settles_after, "settles_after", 0, MAX_COUNT)
    return check_timing(Timing(expire_after, settles_after))


def start(calibrator: Calibrator, targets: Targets, timing: Timing, folder: Path | None) -> Ledger:
    """Start a tracker. Starting again with its current calibrator and its targets opens the one that is there."""
    for name, target in targets._asdict().items():
        if not isinstance(target, numbers.Real) or not 0 < float(target) < 1:
            raise InputError(f"{name} is {target!r}, but must be a fraction such as 0.9")
    timing = _checked(timing)
    wanted = NewStore(stored_bytes(calibrator), Targets(*map(float, targets)))
    if folder is not None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, but a tracker needs a folder")
        folder.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(folder, wanted)
    if not ledger.is_current(calibrator):
        raise InputError(
            f"{folder} already holds a tracker with another calibrator. Open it to go on as it is, and switch "
            "(--switch) to give it a new model"
        )
    if ledger.targets != wanted.targets:
        raise InputError(
            f"{folder} already holds a tracker with a coverage of {ledger.targets.coverage} and a recall of "
            f"{ledger.targets.recall}; open that one, or start in a new folder"
        )
    ledger.resume(timing)
    return ledger


def reopen(folder: Path, timing: Timing) -> Ledger:
    timing = _checked(timing)
    if not (folder / STORE_FILE).is_file():
        raise no_tracker(folder)
    ledger = Ledger(folder)
    ledger.resume(timing)
    return ledger
