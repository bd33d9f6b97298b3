"""A tracker's history in words: what to do next, and why."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.drift.monitoring.result import CHECK_FEATURES, REFIT, check_column, columns_in_words
from adats_jax.limits import POOLED_PERIODS
from adats_jax.statistics.segments import large_enough_to_show, segments_verdict
from adats_jax.statistics.selection_bias import WELL_REPRESENTED

Record = dict[str, Any]
History = Sequence[Record]
_MOVED = {
    None: "has too few rows to test for drift",
    "none": "is an ordinary one",
    "classes": "has other class shares than the calibration rows",
    "inputs": "has inputs that have moved since calibration",
    "scores": "has features as they were, and other scores for them: the classifier seems to have changed",
    "labels": "has ordinary inputs, but the labels up to it contradict the original fit",
}
_SWITCH = "Give the tracker any new calibrator with --switch."
_WAIT = (
    "Wait for the late labels, or label some rows that --ask picks, which count at once. If you know how many periods "
    "it takes until a label is final, say so with --settles-after."
)


class Watched(NamedTuple):
    """A tracker's newest model, its targets, and when its labels are final."""

    model: int
    coverage: float
    recall: float
    settles_after: int | None


def is_binary(history: History) -> bool:
    return "auroc" in history[0]


def has_drifted(history: History, model: int, last_begun: Any) -> bool:
    """Whether there is drift in this model's last period that could be tested, or in its newest trusted labels.

    The period that was begun last counts too, so that one with a mistaken later date cannot hide it.
    """
    history = [one for one in history if one["model"] == model]
    tested = [one for one in history if one["drift"] is not None]
    newest = tested[-1:] + [one for one in tested if one["period"] == last_begun]
    labelled = [one for one in history if one["represented"]][-1:]
    return any(one["drift"] != "none" for one in newest) or any(one["drift"] == "labels" for one in labelled)


def _figure(value: float, ends: tuple[float, float], form: str) -> str:
    """A figure with its interval, unless that is as narrow as the figure's last digit."""
    low, high = (format(end, form) for end in ends)
    if low == high or ends[1] - ends[0] < 1e-4:
        return format(value, form)
    return f"about {value:{form}} (95% interval {low} to {high})"


def _of_period(record: Record, field: str, form: str = ".1%") -> str:
    return _figure(record[field], record[f"{field}_interval"], form)


def _mean_so_far(history: History, field: str) -> str | None:
    """A rate's mean over periods, in words. Their errors are taken to be independent."""
    known = [one for one in history if one[field] is not None]
    if not known:
        return None
    shares = np.array([one["rows"] for one in known]) / sum(one["rows"] for one in known)
    rates = np.array([one[field] for one in known])
    ends = np.array([one[f"{field}_interval"] for one in known])
    mean = shares @ rates
    margin = float(np.linalg.norm(shares * np.abs(ends.T - rates).max(axis=0)))
    return _figure(mean, (max(0, mean - margin), min(1, mean + margin)), ".1%")


def _promise_so_far(history: History, watched: Watched) -> str:
    if is_binary(history):
        recalled = _mean_so_far(history, "recall")
        return f" The flags aim at a recall of {watched.recall * 100:g}%, and had {recalled}." if recalled else ""
    covered = _mean_so_far(history, "coverage")
    sets = f"{watched.coverage * 100:g}% prediction sets"
    return f" The {sets} covered the true class in {covered} of rows." if covered else ""


def _performance(history: History, newest_scored: Record) -> str:
    """How the model did lately, in the figures that suit its task."""
    if not is_binary(history):
        last = history[-1]
        return f"In period {last['period']} the classifier's accuracy was {_of_period(last, 'accuracy')}."
    forms = {
        "recall": ("the flags' recall", ".1%"),
        "precision": ("the flags' precision", ".1%"),
        "auroc": ("the AUROC", ".3f"),
        "observed_to_expected": ("observed over expected positives", ".2f"),
    }
    parts = [
        f"{name} was {_of_period(newest_scored, field, form)}"
        for field, (name, form) in forms.items()
        if newest_scored[field] is not None
    ]
    figures = "; ".join(parts) or "too few rows have labels for a recall or a precision"
    return f"In period {newest_scored['period']}, the newest with usable labels, {figures}."


def _what_moved(record: Record) -> str:
    if record["moved_columns"]:
        return f"Period {record['period']} {_MOVED['inputs']}. {columns_in_words(record['moved_columns'])}"
    if record["features_broken"]:
        return f"In period {record['period']} the features no longer match the logits that they came with."
    return f"Period {record['period']} {_MOVED[record['drift']]}."


def _waiting(history: History) -> list[str]:
    held = [one for one in history if one["waiting"]]
    if not held:
        return []
    count = f"{len(held):,} periods are" if len(held) > 1 else "1 period is"
    return [
        f"{count} held back, as the labels so far may not be final or a fair sample. Period {held[-1]['period']} "
        f"waits for {held[-1]['waiting']}."
    ]


def _mean(history: History, field: str) -> float:
    return float(np.average([one[field] for one in history], weights=[one["rows"] for one in history]))


def newest_with_segments(history: History) -> Record | None:
    """The newest period that has segments and trusted labels, or else just segments. Tiny segments are left out."""
    shown = [one | {"segments": large_enough_to_show(one["segments"])} for one in history if "segments" in one]
    having = [one for one in shown if one["segments"]]
    candidates = [one for one in having if one["represented"]] or having
    return candidates[-1] if candidates else None


def _next_step(history: History, scored: History, watched: Watched) -> str:
    """What to do, the most urgent first. `scored` are the periods with usable labels."""
    last = history[-1]
    if last["drift"] == "scores":
        return f"{REFIT} {_SWITCH}"
    if last["moved_columns"]:
        return f"{check_column(last['moved_columns'][0])} If the change is real, keep giving the tracker labels."
    if last["features_broken"]:
        return f"{CHECK_FEATURES} {_SWITCH}"
    if scored and scored[-1]["doubt"]:
        return (
            f"Are these labels final? Up to period {scored[-1]['period']}, {scored[-1]['doubt']}, and the tracker is "
            "learning that as drift. If corrections are still to come, say how many periods they take with "
            "--settles-after. If the labels are final, give --settles-after 0."
        )
    if any(one["waiting"] for one in history):
        return _WAIT if watched.settles_after is None else "Keep serving, and wait for the labels to settle."
    if not scored or np.mean([one["represented"] for one in scored]) < WELL_REPRESENTED:
        return "Label some rows that --ask picks, so that the tracker has a fair sample to learn from."
    return "Keep serving the tracker's current calibrator, and keep giving it labels."


def _verdict_on_model(history: History, watched: Watched) -> list[str]:
    last = history[-1]
    scored = [one for one in history if one["nll_after"] is not None]
    verdict = [_next_step(history, scored, watched), _what_moved(last)]
    if not scored:
        unknown = (
            "This model's rows have no usable labels yet, so it is served as fitted, and accuracy is only a guess."
        )
        return [*verdict, unknown, *_waiting(history)]
    labels = sum(one["labelled"] for one in history)
    verdict += [
        _performance(history, scored[-1]),
        f"{len(scored):,} of {len(history):,} periods have labels that can be used; {labels:,} have come in all. "
        f"On the usable ones, the NLL (lower is better) was {_mean(scored, 'nll_after'):.3f} as served, against "
        f"{_mean(scored, 'nll_before'):.3f} for the original fit.{_promise_so_far(history, watched)}",
        *_waiting(history),
    ]
    if scored[-1] is not last and scored[-1]["drift"] == "labels":
        verdict.append(f"{_what_moved(scored[-1])} It has the newest usable labels.")
    represented = float(np.mean([one["represented"] for one in scored]))
    if represented < WELL_REPRESENTED:
        verdict.append(f"The labels stand for only {represented:.0%} of the rows, so little is known of the rest.")
    judged = newest_with_segments(history)
    if judged:
        about = (
            f"That is for the probabilities as served, by the labels of up to {POOLED_PERIODS} periods that end with "
            f"period {judged['period']}."
        )
        verdict.append(f"{segments_verdict(judged['segments'])} {about}")
    return verdict


def history_verdict(history: History, watched: Watched) -> list[str]:
    """What to do next, and then what the newest model's history shows, a paragraph at a time."""
    own = [one for one in history if one["model"] == watched.model]
    if not history:
        return ["No rows have been observed yet."]
    if not own:
        return [f"Serve the current calibrator with its classifier. Model {watched.model} has no rows yet."]
    verdict = _verdict_on_model(own, watched)
    if len(own) < len(history):
        verdict.append(f"All this is of model {watched.model}, which has served since period {own[0]['period']}.")
    return verdict
