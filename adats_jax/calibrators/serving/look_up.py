"""From what a user asks for, such as a coverage or a precision, to the thresholds that `answer` reads.

A look-up collects `cautions`, which `model_for` gives as warnings on every call, even when the look-up was cached.
"""

import decimal
import numbers
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from adats_jax.calibrators.decisions.flags import TARGETS, Flags
from adats_jax.calibrators.decisions.thresholds import CONFIDENCE_LEVEL
from adats_jax.calibrators.decisions.tracked import in_force
from adats_jax.calibrators.reference.reference import Reference
from adats_jax.calibrators.serving.prediction import THRESHOLDED, Model
from adats_jax.calibrators.state import State
from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import is_traced
from adats_jax.inputs.meaning.positive import class_to_flag
from adats_jax.inputs.per_class import check_costs
from adats_jax.names import listing
from adats_jax.runtime.records import namespace

_NOT_TRACKED = (
    "this calibrator has no tracked thresholds for each class, so it uses those of the original fit; they may miss "
    "their target if the data have drifted"
)
_IF_UNMET = {"precision": "nothing", "recall": "every row", "share": "nothing"}
_COMMON_POSITIVES = 0.75  # Past this share, the second of two named classes is seldom the one that was meant.
_UNTRACKED_COVERAGE = 0.95
_PLAIN_TYPES = frozenset((type(None), bool, int, float, str, np.float64, np.float32))
_MAX_KEPT = 64  # Look-ups for one calibrator. A service asks for a few targets, and a sweep for each only once.
_looked_up: "weakref.WeakKeyDictionary[State, dict[Any, tuple[Model, list[str]]]]" = weakref.WeakKeyDictionary()


class Request(NamedTuple):
    """What a user asks for beyond probabilities. The fields are the options of `export_onnx` and `adats apply`."""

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
        """The names of the outputs of `answer` that these options ask for."""
        asked = {
            "prediction_set": self.coverage is not None,
            "accepted": self.accuracy is not None,
            "novelty": self.novelty,
            "action": self.costs is not None,
            "flagged": any(getattr(self, name) is not None for name in (*TARGETS, "positive")),
        }
        return [name for name, is_asked in asked.items() if is_asked]


def _check_target(state: State, cautions: list[str], name: str, target: Any) -> None:
    """Refuse a target that is not between 0 and 1, and add a caution if adapting has voided its promise."""
    is_number = isinstance(target, numbers.Real) or (isinstance(target, jax.Array | np.ndarray) and not target.ndim)
    if not is_number or not (is_traced(target) or 0 < float(target) < 1):
        example = 0.01 if name == "share" else 0.95
        raise InputError(f"{name} is {target!r}, but must be a fraction such as {example}")
    if state.adjustment is not None and state.tracked is None:
        cautions.append(
            f"this calibrator was adapted to drift, which voids the promise of {name}; fit it again on new labels"
        )


def _reachable(bound: float, is_ceiling: bool = False) -> str:
    """The best possible target, for a message. It is rounded to the safe side, so that asking for it succeeds."""
    rounding = decimal.ROUND_CEILING if is_ceiling else decimal.ROUND_FLOOR
    return f"{decimal.Context(4, rounding).create_decimal(bound):f}"


def _note_if_not_held(cautions: list[str], name: str, target: Any, held: Any) -> None:
    """Add a caution if `target` is not the one that the tracker steers towards, which is `held`."""
    if not is_traced(target, held) and abs(float(target) - float(held)) > 1e-6:
        cautions.append(
            f"this calibrator's tracker holds a {name} of {float(held):.6g}. The threshold for {target} follows the "
            "drift too, but labels do not correct it, so it is no promise"
        )


def _set_threshold(state: State, cautions: list[str], coverage: Any, per_class: bool) -> Any:
    """The lowest probability that puts a class in a set. The default `coverage` is the tracker's, or else 0.95."""
    thresholds = state.require_thresholds("a target coverage")
    tracked = state.tracked
    if coverage is None:
        coverage = _UNTRACKED_COVERAGE if tracked is None else tracked.coverage
    _check_target(state, cautions, "coverage", coverage)
    if tracked is not None and not per_class:
        _note_if_not_held(cautions, "coverage", coverage, tracked.coverage)
        return in_force(thresholds, tracked.thresholds, "coverage").for_coverage(coverage, 1, False)
    threshold = thresholds.for_coverage(coverage, state.schema.num_classes, bool(per_class))
    if tracked is not None and tracked.flags is not None:  # Covering one class is recalling it.
        _note_if_not_held(cautions, "recall", coverage, tracked.recall)
        return namespace(threshold).where(tracked.flags.recall.any(), tracked.flags.for_recall(coverage), threshold)
    if tracked is not None:
        cautions.append(_NOT_TRACKED)
    if is_traced(threshold):
        return threshold
    unbounded = int(np.sum(np.asarray(threshold) == 0))
    if unbounded:
        which = f" for {unbounded} of the classes, so these are" if per_class else ", so every class is"
        cautions.append(
            f"a coverage of {coverage} needs more independent calibration rows than there were{which} in every set; "
            "lower the coverage, or add rows"
        )
    return threshold


def _accept_threshold(state: State, cautions: list[str], accuracy: Any) -> Any:
    """The lowest confidence at which a row is accepted; infinite if no threshold can promise the `accuracy`."""
    state.require_one_label("a target accuracy")
    thresholds = state.require_thresholds("a target accuracy")
    _check_target(state, cautions, "accuracy", accuracy)
    if state.tracked is not None:
        thresholds = in_force(thresholds, state.tracked.thresholds, "confidence")
    threshold = thresholds.for_accuracy(accuracy)
    if not is_traced(threshold) and np.isinf(np.asarray(threshold)):
        source = "calibration rows" if state.tracked is None else "tracker's labels"
        most = float(np.asarray(thresholds.accuracy).max())
        cautions.append(
            f"no threshold reaches an accuracy of {accuracy} with {CONFIDENCE_LEVEL:.0%} confidence, so nothing is "
            f"accepted. The most that the {source} can promise is {_reachable(most)}; lower the target, or add "
            "independent rows"
        )
    return threshold


def _note_if_unmet(
    state: State, cautions: list[str], flags: Flags, name: str, target: Any, thresholds: np.ndarray, label: int
) -> None:
    """Add a caution if no threshold can promise the `target`, whose `name` is precision, recall or share."""
    schema = state.schema
    is_unmet = np.isinf(thresholds)
    if name == "recall":
        is_unmet |= thresholds == 0
    if state.tracked is None:
        start = f"the calibration rows cannot promise a {name} of {target} with {CONFIDENCE_LEVEL:.0%} confidence"
    else:
        start = f"the tracker's rows cannot promise a {name} of {target}"

    if schema.multilabel and is_unmet.any():
        names = [schema.class_names[one] if schema.class_names else str(one) for one in np.flatnonzero(is_unmet)]
        cautions.append(
            f"{start} for {len(names)} of the labels, so {_IF_UNMET[name]} is flagged for these: {listing(names)}"
        )
    elif not schema.multilabel and is_unmet[label]:
        best = _reachable(flags.best(name, label), is_ceiling=name == "share")
        more_rows = "independent rows" if name == "share" else "independent rows of that class"
        cautions.append(
            f"{start}, so {_IF_UNMET[name]} is flagged. The best that they can promise is {best}; ease the target, "
            f"or add {more_rows}"
        )


def _note_if_common(state: State, cautions: list[str]) -> None:
    """Add a caution if the class that is flagged by default is the common one.

    A calibrator whose fit chose no positive class flags the second. Of "fraud" and "ok", that is the wrong one.
    """
    names = state.schema.class_names
    reference = state.reference
    if not names or not isinstance(reference, Reference) or is_traced(reference.class_shares):
        return
    share = float(np.asarray(reference.class_shares)[1])
    if share > _COMMON_POSITIVES:
        cautions.append(
            f"this flags the second class, {names[1]!r}, which is {share:.0%} of the calibration rows; say which "
            "class to flag with positive= (--positive)"
        )


def _flag_target(state: State, request: Request) -> tuple[str, Any]:
    """The name and value of the one target that `flag` should meet."""
    given = [name for name in TARGETS if getattr(request, name) is not None]
    if not given and state.tracked is not None and state.tracked.recall is not None:
        return "recall", state.tracked.recall
    if len(given) != 1:
        raise InputError("to flag rows, give exactly one of precision, recall and share")
    return given[0], getattr(request, given[0])


def _with_flags(state: State, cautions: list[str], model: Model, request: Request) -> Model:
    """The model with the threshold of `flag`, and the class that it applies to."""
    name, target = _flag_target(state, request)
    flags = state.require_flags()
    label = class_to_flag(request.positive, state.schema)
    _check_target(state, cautions, name, target)
    if request.positive is None and state.schema.positive_is_assumed:
        _note_if_common(state, cautions)

    tracked = state.tracked
    if tracked is not None and tracked.flags is not None:
        flags = in_force(flags, tracked.flags, "recall")
        if name == "recall":
            _note_if_not_held(cautions, name, target, tracked.recall)
        elif name == "precision":
            cautions.append(
                "a tracker's precision is what its probabilities expect; it is not checked against labels, so it "
                "is no promise"
            )
    elif tracked is not None:
        cautions.append(_NOT_TRACKED)
    look_ups = {"precision": flags.for_precision, "recall": flags.for_recall, "share": flags.for_share}
    thresholds: Any = look_ups[name](target)
    if not is_traced(thresholds):
        thresholds = np.asarray(thresholds)
        _note_if_unmet(state, cautions, flags, name, target, thresholds, label)

    if state.schema.multilabel:
        return model._replace(flag_threshold=thresholds)
    is_positive = (np.arange(state.schema.num_classes) == label).astype(np.float32)
    return model._replace(flag_threshold=thresholds[label], flag_class=is_positive)


def _look_up(state: State, cautions: list[str], wanted: tuple[str, ...], request: Request) -> Model:
    model = state.model
    fitted = state.thresholds if state.tracked is None else None
    if "novelty" in wanted:
        model = model._replace(reference=state.require_reference("novelty"))
    if "prediction_set" in wanted:
        threshold = _set_threshold(state, cautions, request.coverage, request.per_class)
        model = model._replace(set_threshold=threshold, tie_order=None if fitted is None else fitted.tie_order)
    if "accepted" in wanted:
        model = model._replace(accept_threshold=_accept_threshold(state, cautions, request.accuracy))
    if "action" in wanted:
        model = model._replace(costs=check_costs(request.costs, state.schema))
    if "flagged" in wanted:
        model = _with_flags(state, cautions, model, request)
    if fitted is not None and not THRESHOLDED.isdisjoint(wanted):
        model = model._replace(threshold_temperature=fitted.temperature)
    return model


def model_for(state: State, wanted: tuple[str, ...], request: Request) -> Model:
    """The model, with every threshold that the `wanted` answers need.

    A look-up takes half as long as predicting a row, so it is cached, unless the request holds arrays or is traced.
    """
    kinds = tuple(map(type, request))
    cautions = list[str]()
    if is_traced(state.summary.counts) or not _PLAIN_TYPES.issuperset(kinds):
        model = _look_up(state, cautions, wanted, request)
    else:
        kept = _looked_up.setdefault(state, {})
        key = (wanted, request, kinds)
        found = kept.get(key)
        if found is not None:
            model, cautions = found
        else:
            model = _look_up(state, cautions, wanted, request)
            if len(kept) < _MAX_KEPT and not is_traced(*jax.tree.leaves(model)):
                kept[key] = model, cautions
    for caution in cautions:
        warn(caution)
    return model
