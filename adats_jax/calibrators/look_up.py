"""From what a user asks for, such as a coverage or a precision, to the thresholds that `answer` reads."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adats_jax.calibrators.decisions.thresholds import CONFIDENCE_LEVEL
from adats_jax.calibrators.decisions.tracked import in_force
from adats_jax.calibrators.flag_look_up import with_flags
from adats_jax.calibrators.prediction import THRESHOLDED, Model
from adats_jax.calibrators.request import NOT_TRACKED, Request, check_target, note_if_not_held, reachable
from adats_jax.calibrators.state import State
from adats_jax.errors import warn
from adats_jax.inputs.arrays import is_traced
from adats_jax.inputs.per_class import check_costs

_UNTRACKED_COVERAGE = 0.95
_PLAIN_TYPES = frozenset((type(None), bool, int, float, str, np.float64, np.float32))
_MAX_KEPT = 64  # Look-ups for one calibrator. A service asks for a few targets, and a sweep for each only once.
_looked_up: "weakref.WeakKeyDictionary[State, dict[Any, tuple[Model, list[str]]]]" = weakref.WeakKeyDictionary()


def _set_threshold(state: State, cautions: list[str], coverage: Any, per_class: bool) -> Any:
    """Without a `coverage`, it is the tracker's, or else 0.95."""
    thresholds = state.require_thresholds("a target coverage")
    tracked = state.tracked
    if coverage is None:
        coverage = _UNTRACKED_COVERAGE if tracked is None else tracked.coverage
    check_target(state, cautions, "coverage", coverage)
    with jax.ensure_compile_time_eval():
        if tracked is not None and not per_class:
            note_if_not_held(cautions, "coverage", coverage, tracked.coverage)
            return in_force(thresholds, tracked.thresholds, "coverage").for_coverage(coverage, 1, False)
        threshold = thresholds.for_coverage(coverage, state.schema.num_classes, bool(per_class))
        if tracked is not None and tracked.flags is not None:  # Covering one class is recalling it.
            note_if_not_held(cautions, "recall", coverage, tracked.recall)
            return jnp.where(tracked.flags.recall.any(), tracked.flags.for_recall(coverage), threshold)
    if tracked is not None:
        cautions.append(NOT_TRACKED)
    if not is_traced(threshold) and (unbounded := int(np.sum(np.asarray(threshold) == 0))):
        which = f"{unbounded} of the classes, so these are" if per_class else "that, so every class is"
        cautions.append(
            f"a coverage of {coverage} needs more independent calibration rows than there were for {which} in every set"
        )
    return threshold


def _accept_threshold(state: State, cautions: list[str], accuracy: Any) -> Any:
    _, thresholds = state.require_reference("a target accuracy")
    check_target(state, cautions, "accuracy", accuracy)
    with jax.ensure_compile_time_eval():
        if state.tracked is not None:
            thresholds = in_force(thresholds, state.tracked.thresholds, "confidence")
        threshold = thresholds.for_accuracy(accuracy)
    if not is_traced(threshold) and np.isinf(np.asarray(threshold)):
        source = "calibration rows" if state.tracked is None else "tracker's labels"
        most = float(np.asarray(thresholds.accuracy).max())
        cautions.append(
            f"no threshold reaches an accuracy of {accuracy} with {CONFIDENCE_LEVEL:.0%} confidence, so nothing is "
            f"accepted. The most that the {source} can promise is {reachable(most)}; lower the target, or add "
            "independent rows"
        )
    return threshold


def _look_up(state: State, cautions: list[str], wanted: tuple[str, ...], request: Request) -> Model:
    model = state.model
    fitted = state.thresholds if state.tracked is None else None
    if "novelty" in wanted:
        model = model._replace(reference=state.require_any_reference("novelty"))
    if "prediction_set" in wanted:
        threshold = _set_threshold(state, cautions, request.coverage, request.per_class)
        model = model._replace(set_threshold=threshold, tie_order=None if fitted is None else fitted.tie_order)
    if "accepted" in wanted:
        model = model._replace(accept_threshold=_accept_threshold(state, cautions, request.accuracy))
    if "action" in wanted:
        model = model._replace(costs=check_costs(request.costs, state.schema))
    if "flagged" in wanted:
        model = with_flags(state, cautions, model, request)
    if fitted is not None and not THRESHOLDED.isdisjoint(wanted):
        model = model._replace(threshold_temperature=fitted.temperature)
    return model


def model_for(state: State, wanted: tuple[str, ...], request: Request) -> Model:
    """With all that the `wanted` answers need. A look-up takes half as long as predicting a row, so it is kept."""
    kinds = tuple(map(type, request))
    cautions = list[str]()
    if is_traced(state.summary.counts) or not _PLAIN_TYPES.issuperset(kinds):
        model = _look_up(state, cautions, wanted, request)
    else:
        kept = _looked_up.setdefault(state, {})
        key = (wanted, request, kinds)
        if (found := kept.get(key)) is None:
            found = _look_up(state, cautions, wanted, request), cautions
            if len(kept) < _MAX_KEPT and not is_traced(*jax.tree.leaves(found[0])):
                kept[key] = found
        model, cautions = found
    for caution in cautions:
        warn(caution)
    return model
