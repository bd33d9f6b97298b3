"""Periods of time, which are whole numbers or dates."""

import contextlib
import datetime
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_array, text_array
from adats_jax.names import as_text

Period = int | datetime.date
# More periods than this, with under two rows each, are taken for timestamps, such as pandas' milliseconds in JSON.
_MANY_PERIODS = 50
_DAYS_AHEAD = 100  # A period may be named by its last day, which can be a quarter of a year ahead.
# A date is taken to have the wrong year if this few rows, by count and by share, lie within this many days of it.
_STRAY_ROWS = 50
_STRAY_SHARE = 0.01
_STRAY_DAYS = 300


def parse_period(value: Any) -> Period | None:
    """The whole number or date that a value stands for, or None if it is neither. A time counts as its date."""
    text = as_text(value).strip()
    if whole := re.fullmatch(r"([+-]?\d{1,18})(\.0*)?", text):
        return int(whole[1])
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d", text):  # A month is named by its first day.
            text += "-01"
        return datetime.datetime.fromisoformat(text).date()
    return None


def check_periods(period: Any, rows: int) -> dict[Period, np.ndarray]:
    """The rows of each period, earliest first. `period` is one for all rows, or one for each."""
    kind = getattr(period, "dtype", None)
    if getattr(kind, "tz", None) or getattr(kind, "time_zone", None):  # NumPy would take the date in UTC.
        period = list(map(str, period))
    array = np.array([period]) if np.ndim(period) == 0 else as_array(period, "period").reshape(-1)
    if np.ndim(period) and len(array) != rows:
        raise InputError(f"there are {len(array):,} periods for {rows:,} rows; give one for all rows, or one a row")
    values, inverse = np.unique(text_array(array) if array.dtype == object else array, return_inverse=True)
    parsed = [parse_period(value) for value in values]
    if None in parsed:
        found = as_text(values[parsed.index(None)])[:40]
        raise InputError(f"the period {found!r} is neither a whole number nor a date such as 2026-03-01")
    if len(set(map(type, parsed))) > 1:
        raise InputError("the periods mix dates and numbers; use one kind")
    periods, codes = np.unique(np.array(parsed, object), return_inverse=True)
    if len(periods) > max(_MANY_PERIODS, rows / 2):
        raise InputError(
            f"{rows:,} rows have {len(periods):,} periods, such as {periods[0]}. If these are times, give dates"
        )
    codes = np.broadcast_to(codes[inverse], rows)
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(periods, members, strict=True))


def refuse_stray_dates(counts: Mapping[Any, int], first_rows: Mapping[Any, int], known: list[int]) -> None:
    """Raise an error for a date that looks mistyped: far in the future, or far from nearly all other rows.

    `counts` is the number of new rows on each date, and `known` the ordinals of the dates that were recorded before.
    """
    days = np.array([date.toordinal() for date in counts])
    rows = np.array(list(counts.values()))
    all_days = np.array([*known, *days])
    for date in sorted(date for date in counts if date.toordinal() not in known):
        day = date.toordinal()
        latest_before = all_days[all_days < day].max(initial=datetime.date.today().toordinal())
        is_ahead = day - latest_before > _DAYS_AHEAD
        rows_nearby = rows[np.abs(days - day) <= _STRAY_DAYS].sum()
        is_few = rows_nearby < min(_STRAY_ROWS, _STRAY_SHARE * rows.sum())
        if is_ahead or (is_few and all(abs(one - day) > _STRAY_DAYS for one in known)):
            where = "far in the future" if is_ahead else "far from all other rows"
            raise InputError(f"row {first_rows[date]} is dated {date}, which is {where}; nothing was recorded")


def periods_in_words(count: int) -> str:
    return "1 period" if count == 1 else f"{count} periods"
