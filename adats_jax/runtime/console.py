"""What the two commands share: progress on standard error, and errors as one message."""

import errno
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from adats_jax.errors import InputError, RunError

BAD_INPUT, FAILED, INTERRUPTED = 2, 1, 130


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def show_progress(level: int) -> None:
    logger = logging.getLogger("adats_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
    logger.setLevel(level)
    warnings.showwarning = _show_warning


def exit_status(command: Callable[[], None]) -> int:
    """Run a command. Faults that the user can mend are printed without a traceback."""
    try:
        command()
    except InputError as error:
        message, status = str(error), BAD_INPUT
    except RunError as error:
        message, status = str(error), FAILED
    except BrokenPipeError:
        return FAILED
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full; free some space and run the same command again" if is_full else error.strerror
        message = f"{error.filename}: {cause}" if error.filename and cause else cause or str(error)
        status = FAILED if is_full else BAD_INPUT
    except MemoryError:
        message, status = "there is not enough memory for this many rows", FAILED
    except KeyboardInterrupt:
        message, status = "interrupted", INTERRUPTED
    else:
        return 0
    print(f"error: {message}", file=sys.stderr)
    return status
