"""What a user asks of a calibrator, such as a coverage or a precision, and the cautions that it may earn."""

import decimal
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from adats_jax.calibrators.decisions.flags import TARGETS
from adats_jax.calibrators.state import State
from adats_jax.errors import InputError
from adats_jax.inputs.arrays import is_traced

NOT_TRACKED = "this calibrator has no tracked thresholds for each class, so these are the fit's, which drift voids"


class Request(NamedTuple):
    """The options of `export_onnx` and `adats apply`."""

    novelty: bool = False
    coverage: Any = None
    per_class: bool = False
    accuracy: Any = None
    costs: Any = None
    precision: Any = None
    recall: Any = None
    share: Any = None
    positive: Any = None

    @property
    def answers(self) -> list[str]:
        """Those that the options ask for."""
        asked = {
            "prediction_set": self.coverage is not None,
            "accepted": self.accuracy is not None,
            "novelty": self.novelty,
            "action": self.costs is not None,
            "flagged": any(getattr(self, name) is not None for name in (*TARGETS, "positive")),
        }
        return [name for name, is_asked in asked.items() if is_asked]


def check_target(state: State, cautions: list[str], name: str, target: Any) -> None:
    is_number = isinstance(target, numbers.Real) or (isinstance(target, jax.Array | np.ndarray) and not target.ndim)
    if not is_number or not (is_traced(target) or 0 < float(target) < 1):
        raise InputError(f"{name} is {target!r}, but must be a fraction such as {0.01 if name == 'share' else 0.95}")
    if state.adjustment is not None and state.tracked is None:
        cautions.append(
            f"this calibrator was adapted to drift, which voids the promise of {name}; fit it again on new labels"
        )


def reachable(bound: float, is_ceiling: bool = False) -> str:
    """Rounded so that it is met when it is given back as the target."""
    rounding = decimal.ROUND_CEILING if is_ceiling else decimal.ROUND_FLOOR
    return f"{decimal.Context(4, rounding).create_decimal(bound):f}"


def note_if_not_held(cautions: list[str], name: str, target: Any, held: Any) -> None:
    if not is_traced(target, held) and abs(float(target) - float(held)) > 1e-6:
        cautions.append(
            f"this calibrator's tracker holds a {name} of {float(held):.6g}; one of {target} follows the drift too, "
            "but is no promise"
        )
