"""What the package raises and warns."""

import inspect
import numbers
import warnings
from pathlib import Path


class InputError(ValueError):
    """Arrays, a file or a setting that cannot be used. The message names the cause."""


class TooFewRows(InputError):
    """A series of files goes on past one that raises this."""

    def __init__(self, message: str, rows: int = 0) -> None:
        super().__init__(message)
        self.rows = rows


class RunError(RuntimeError):
    """An experiment that had to stop although its input was sound."""


class CalibrationWarning(UserWarning):
    """Input that can be used, but is probably not what was meant."""


def warn(message: str) -> None:
    """Warn from the first frame outside this package, which is the user's own line."""
    package = str(Path(__file__).parent)
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, CalibrationWarning, stacklevel=level)


def check_version(found: object, newest: int, what: object) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{what} has no valid format version; the file is damaged")
    if found > newest:
        raise InputError(
            f"{what} is in format version {found}, which is newer than this release reads ({newest}); upgrade adats-jax"
        )


def check_whole_number(value: object, name: str, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return int(value)
