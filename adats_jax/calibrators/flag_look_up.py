"""From a target precision, recall or share to the threshold of `flag`."""

from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.decisions.flags import TARGETS, Flags
from adats_jax.calibrators.decisions.thresholds import CONFIDENCE_LEVEL
from adats_jax.calibrators.decisions.tracked import in_force
from adats_jax.calibrators.prediction import Model
from adats_jax.calibrators.request import NOT_TRACKED, Request, check_target, note_if_not_held, reachable
from adats_jax.calibrators.state import State
from adats_jax.errors import InputError
from adats_jax.inputs.arrays import is_traced
from adats_jax.inputs.names import listing
from adats_jax.inputs.positive import class_to_flag

_IF_UNMET = {"precision": "nothing", "recall": "every row", "share": "nothing"}
_COMMON_POSITIVES = 0.75  # Past this share, the second of two named classes is seldom the one that was meant.


def _note_if_unmet(
    state: State, cautions: list[str], flags: Flags, name: str, target: Any, thresholds: np.ndarray, label: int
) -> None:
    schema = state.schema
    is_unmet = np.isinf(thresholds) | ((thresholds == 0) & (name == "recall"))
    start = f"the calibration rows cannot promise a {name} of {target} with {CONFIDENCE_LEVEL:.0%} confidence"
    if state.tracked is not None:
        start = f"the tracker's rows cannot promise a {name} of {target}"
    if schema.multilabel and is_unmet.any():
        names = [schema.class_names[one] if schema.class_names else str(one) for one in np.flatnonzero(is_unmet)]
        cautions.append(
            f"{start} for {len(names)} of the labels, so {_IF_UNMET[name]} is flagged for these: {listing(names)}"
        )
    elif not schema.multilabel and is_unmet[label]:
        cautions.append(
            f"{start}, so {_IF_UNMET[name]} is flagged. The best that they can promise is "
            f"{reachable(flags.best(name, label), is_ceiling=name == 'share')}; ease the target, or add "
            f"independent rows{' of that class' * (name != 'share')}"
        )


def _note_if_common(state: State, cautions: list[str]) -> None:
    """A calibrator that remembers no positive class flags the second, which of fraud and ok is the common one."""
    names = state.schema.class_names
    reference = state.reference
    if not names or reference is None or is_traced(reference.class_shares):
        return
    if (share := float(np.asarray(reference.class_shares)[1])) > _COMMON_POSITIVES:
        cautions.append(
            f"this flags the second class, {names[1]!r}, which is {share:.0%} of the calibration rows; say which "
            "class to flag with positive= (--positive)"
        )


def with_flags(state: State, cautions: list[str], model: Model, request: Request) -> Model:
    given = {name: target for name in TARGETS if (target := getattr(request, name)) is not None}
    if not given and state.tracked is not None and state.tracked.recall is not None:
        given = {"recall": state.tracked.recall}
    if len(given) != 1:
        raise InputError("to flag rows, give exactly one of precision, recall and share")
    ((name, target),) = given.items()
    flags = state.require_flags()
    label = class_to_flag(request.positive, state.schema)
    check_target(state, cautions, name, target)
    if request.positive is None and state.schema.positive is None and not state.schema.multilabel:
        _note_if_common(state, cautions)
    with jax.ensure_compile_time_eval():
        if (tracked := state.tracked) is not None and tracked.flags is not None:
            flags = in_force(flags, tracked.flags, "recall")
            if name == "recall":
                note_if_not_held(cautions, name, target, tracked.recall)
            elif name == "precision":
                cautions.append("a tracker's precision is what its probabilities expect, and is no promise")
        elif tracked is not None:
            cautions.append(NOT_TRACKED)
        thresholds = getattr(flags, f"for_{name}")(target)
    if not is_traced(thresholds):
        _note_if_unmet(state, cautions, flags, name, target, thresholds := np.asarray(thresholds), label)
    if state.schema.multilabel:
        return model._replace(flag_threshold=thresholds)
    is_positive = (np.arange(state.schema.num_classes) == label).astype(np.float32)
    return model._replace(flag_threshold=thresholds[label], flag_class=is_positive)
