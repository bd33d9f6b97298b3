"""What the two commands share: progress on standard error, and errors as one message."""

import errno
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from adats_jax.errors import InputError, RunError

FAILED = 1
BAD_INPUT = 2
DRIFTED = 3
INTERRUPTED = 130
TERMINATED = 143  # 128 + SIGTERM, which tells a launcher to start the same command again.
_BAD_CACHE_ENTRY = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '(.+?)'")


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    """Print a warning as one line. One about a damaged entry of our compile cache deletes that entry instead."""
    if entry := _BAD_CACHE_ENTRY.match(str(message)):
        from adats_jax.runtime.compilation import forget_compiled

        if forget_compiled(entry[1]):
            return
    print(f"warning: {message}", file=sys.stderr)


def show_progress(level: int) -> None:
    logger = logging.getLogger("adats_jax")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.propagate = False
    logger.setLevel(level)
    warnings.showwarning = _show_warning


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command. Faults that the user can mend are printed without a traceback."""
    try:
        status = command() or 0
        sys.stdout.flush()
    except InputError as error:
        message = str(error)
        status = BAD_INPUT
    except RunError as error:
        message = str(error)
        status = FAILED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return FAILED
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full; free some space and run the same command again" if is_full else error.strerror
        message = cause or str(error)
        if error.filename and cause:
            message = f"{error.filename}: {cause}"
        status = FAILED if is_full or error.errno == errno.EFBIG else BAD_INPUT
    except MemoryError:
        message = "there is not enough memory for this many rows"
        status = FAILED
    except KeyboardInterrupt:
        message = "interrupted"
        status = INTERRUPTED
    else:
        return status
    print(f"error: {message}", file=sys.stderr)
    return status
