"""One look for every figure, with Okabe and Ito's palette and Tol's, which the colour-blind can tell apart."""

import contextlib
import dataclasses
import io
import math
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from adats_jax.calibrators.methods import AS_PUBLISHED
from adats_jax.report.rendering import one_line

BLUE = "#0072B2"
SKY = "#56B4E9"
GREEN = "#009E73"
ORANGE = "#E69F00"
VERMILION = "#D55E00"
PURPLE = "#CC79A7"
GREY = "#8C8C8C"
INK = "#222222"
_METHODS = {
    "none": (GREY, "x"),
    "temperature": (ORANGE, "s"),
    "temperature-ece": (VERMILION, "D"),
    "adats-paper": (PURPLE, "v"),
    AS_PUBLISHED: ("#AA3377", "1"),
    "adats": (BLUE, "o"),
    "adats+augmented": (SKY, "^"),
    "adats+adapted": (INK, "d"),
    "auto": (GREEN, "P"),
    "auto+augmented": ("#117733", "*"),
    "temperature+adapted": ("#882255", "p"),
    "vector": ("#332288", "<"),
    "dirichlet": ("#999933", ">"),
    "isotonic": ("#AA4499", "h"),
    "ets": ("#661100", "X"),
    "pts": ("#6699CC", "8"),
}
_SPARE = ("#44AA99", "#CC6677", "#997700", "#664400")
_WIDTH = 10.0  # In inches: at 130 dots each, a figure fills the page's column.
_SETTINGS: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # A class name may hold dollar signs.
    "text.usetex": False,
}


@dataclasses.dataclass(frozen=True)
class Plot:
    name: str
    title: str
    guide: str
    figure: Figure

    def render(self, file_format: str) -> bytes:
        buffer = io.BytesIO()
        with styled():
            metadata = {"CreationDate": None} if file_format == "pdf" else {}
            self.figure.savefig(buffer, format=file_format, dpi=130, metadata=metadata)
        return buffer.getvalue()


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def colour(method: str) -> str:
    return _METHODS[method][0] if method in _METHODS else _SPARE[zlib.crc32(method.encode()) % len(_SPARE)]


def curve(method: str, index: int, count: int) -> dict[str, Any]:
    """The look of one of `count` curves. Each is thinner than the last, with hollow markers, so equal ones all show."""
    left = 1 - index / max(1, count - 1)
    return {
        "color": colour(method),
        "linewidth": 0.8 + 1.6 * left,
        "linestyle": ("-", "--", "-.")[index % 3],
        "marker": _METHODS[method][1] if method in _METHODS else ".",
        "markersize": 3.5 + 5 * left,
        "fillstyle": "none",
    }


def short(name: str, length: int = 22) -> str:
    """A user's name, fit for an axis. A leading underscore would hide it from a legend."""
    name = one_line(name)
    if len(name) > length:
        name = f"{name[: length - 1]}…"
    return f" {name}" if name.startswith("_") else name


def panels(count: int, per_row: int, height: float, **shared: Any) -> tuple[Figure, list[Any]]:
    """A full-width figure with `count` axes, in rows that are as even as they can be."""
    rows = math.ceil(count / per_row)
    figure = Figure((_WIDTH, rows * height), layout="constrained")
    axes = list(figure.subplots(rows, math.ceil(count / rows), squeeze=False, **shared).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def legend_below(figure: Figure, axes: Any) -> None:
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=min(len(labels), 6))
