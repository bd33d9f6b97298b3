"""Fitting `adats` and `adats-fused`, which are kept only if they beat one temperature out of fold.

The fit is small, convex linear algebra, and runs in NumPy: compiling it would take longer than doing it.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators.methods.adaptive.evidence import Evidence, gather_evidence
from adats_jax.calibrators.methods.adaptive.model import Adaptive, Fused, sharpened, tempered_logs
from adats_jax.calibrators.methods.adaptive.perturbation import Perturbation, fit_detector, mixed, with_severity
from adats_jax.calibrators.methods.adaptive.pooling import MAX_COLUMNS
from adats_jax.calibrators.methods.adaptive.stack import fit_stack, logit_readings, out_of_fold
from adats_jax.calibrators.methods.adaptive.trim import fit_trim, trimmed
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.deployment.decisions import HeldOut, judge
from adats_jax.errors import InputError
from adats_jax.outputs.groups import standard_error
from adats_jax.outputs.softmax import scale
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.records import single
from adats_jax.runtime.sharding import chunk_slices

_MIN_MISTAKES = 25  # With fewer, a lucky fit can do real harm.
_MIN_GROUPS = 10
_DOUBT_GROUPS = 300  # With few groups a handful of mistakes decides the gain, and its standard error is too small.
_PRIOR_LOG_ODDS = (-5.0, 3.0)  # The range searched for the prior odds that a row is perturbed.
_PRIOR_STEPS = 7
# Augmented rows may use up the gain on clean rows down to the first share of NLL, and always the second.
_KEPT_GAIN, _ALWAYS_SPENT = 0.003, 0.002


class _Gain(NamedTuple):
    """The share of one temperature's NLL that was saved."""

    value: float
    error: float


@dataclasses.dataclass(frozen=True)
class _Trial:
    """Turns out-of-fold corrections into results, a chunk at a time, since the classes may be very many."""

    task: Task
    evidence: Evidence
    keeps_class: bool

    @property
    def parts(self) -> list[slice]:
        return list(chunk_slices(len(self.evidence.rows), self.task.sample.clean.logits[0].size))

    @property
    def labels(self) -> np.ndarray:
        return self.task.sample.clean.labels[self.evidence.rows].reshape(self.evidence.labels.shape)

    def logs(self, part: slice, copy: int = 0) -> Any:
        if self.evidence.pooling is None:
            return self.evidence.logs[copy][part]
        outputs = (self.task.sample.clean, *self.task.sample.copies)[copy]
        return tempered_logs(outputs.logits[self.evidence.rows[part]], self.task.temperature)

    def spread(self, correction: np.ndarray) -> Any:
        return correction if self.evidence.pooling is None else self.evidence.pooling.spread(correction)

    def logits(self, correction: np.ndarray, part: slice, copy: int = 0) -> Any:
        return self.logs(part, copy) + (0 if self.keeps_class else self.spread(correction[part]))

    def factors(self, correction: np.ndarray, copy: int = 0) -> np.ndarray:
        each = with_progress(self.parts, "Finding temperatures")
        return np.concatenate(
            [sharpened(self.logs(at, copy), self.spread(correction[at]), self.keeps_class)[1] for at in each]
        )

    def results(self, correction: np.ndarray, factor: np.ndarray, trims: np.ndarray, copy: int = 0) -> HeldOut:
        def calibrated(part: slice) -> Any:
            logits = self.logits(correction, part, copy)
            return scale(logits, 1 / trimmed(logits, factor[part], trims[:, part]))

        return judge(calibrated, self.parts, self.labels, self.evidence.rows)

    def baseline(self, copy: int = 0) -> HeldOut:
        return judge(lambda part: self.logs(part, copy), self.parts, self.labels, self.evidence.rows)

    def gain(self, baseline: np.ndarray, nll: np.ndarray) -> _Gain:
        weights = self.evidence.weights
        saved = (baseline - nll) / max(np.average(baseline, weights=weights), 1e-12)
        return _Gain(float(np.average(saved, weights=weights)), standard_error(saved, weights, self.evidence.groups))


def _stack_of(evidence: Evidence, logs: list[np.ndarray], readings: list[dict[str, Any]]) -> tuple:
    joined = {name: np.concatenate([one[name] for one in readings]) for name in readings[0]}
    bounded = evidence.readings[0].keys() - logit_readings(logs[0][:1]).keys()
    labels, weights, folds = (
        np.concatenate([one] * len(logs)) for one in (evidence.labels, evidence.weights, evidence.folds)
    )
    return fit_stack(np.concatenate(logs), joined, bounded, labels, weights / len(logs), folds)


def _fit_perturbation(
    trial: _Trial, stacks: list, trims: np.ndarray, baseline: HeldOut
) -> tuple[Perturbation, list[HeldOut]]:
    """Perturbed rows get the highest prior odds that leave the clean rows most of their promise."""
    evidence = trial.evidence
    detector, log_odds = fit_detector(
        evidence.logs, evidence.projected, evidence.weights, evidence.groups, evidence.folds
    )
    readings = [with_severity(*pair) for pair in zip(evidence.readings, log_odds, strict=True)]
    stack, by_fold = _stack_of(evidence, evidence.logs[1:], readings[1:])
    corrections = [[out_of_fold(each, one, evidence.folds) for each in (stacks, by_fold)] for one in readings]

    def results(prior: float, copy: int) -> HeldOut:
        correction = mixed(corrections[copy][0], corrections[copy][1], log_odds[copy] + single(prior))
        return trial.results(correction, trial.factors(correction, copy), trims, copy)

    low, high = _PRIOR_LOG_ODDS
    least_gain = min(_KEPT_GAIN, trial.gain(baseline.nll, results(-np.inf, 0).nll).value - _ALWAYS_SPENT)
    for _ in range(_PRIOR_STEPS):
        gain = trial.gain(baseline.nll, results(middle := (low + high) / 2, 0).nll)
        low, high = (middle, high) if gain.value > least_gain else (low, middle)
    return Perturbation(detector, stack, single(low)), [results(low, copy) for copy in range(len(readings))]


def _too_little(task: Task) -> str | None:
    clean = task.sample.clean
    if clean.groups is not None and (groups := clean.groups.max() + 1) < _MIN_GROUPS <= len(clean):
        return (
            f"The rows form only {groups} independent groups, too few to check a gain on. Identical rows are one "
            "group, and so are those under one index of a leading axis, unless groups= says otherwise"
        )
    if np.sum(clean.logits.argmax(axis=-1) != clean.labels) < _MIN_MISTAKES:
        return f"Under {_MIN_MISTAKES} mistakes are too few to learn from"
    return None


def _fit(task: Task, kind: type[Adaptive]) -> Fitted:
    if task.sample.clean.multilabel and task.sample.clean.num_classes > MAX_COLUMNS:
        raise InputError(f"{task.summary.method} takes up to {MAX_COLUMNS:,} labels; use the method temperature")
    if reason := _too_little(task):
        return task.fall_back(f"{reason}, so it fell back to one temperature.")
    evidence = gather_evidence(task)
    trial = _Trial(task, evidence, kind is Adaptive)
    stack, stacks = _stack_of(evidence, evidence.logs[:1], evidence.readings[:1])
    correction = out_of_fold(stacks, evidence.readings[0], evidence.folds)
    factor, baseline = trial.factors(correction), trial.baseline()
    trim, trims = fit_trim(
        lambda part: trial.logits(correction, part), trial.parts, factor, trial.labels, evidence.weights, evidence.folds
    )
    notes = [] if task.projection is not None else ["No features were given, so it works from the logits alone."]
    if len(evidence.rows) < len(task.rows.clean):
        notes.append(f"It weighed its evidence on a random {len(evidence.rows):,} of the rows.")
    perturbation = None
    if task.sample.copies:
        perturbation, (held_out, *copies) = _fit_perturbation(trial, stacks, trims, baseline)
        before = np.mean([trial.baseline(copy + 1).nll for copy in range(len(copies))], axis=0)
        after = np.mean([copy.nll for copy in copies], axis=0)
        notes.append(f"On the augmented rows it gains {trial.gain(before, after).value:.2%}.")
        deciding = trial.gain(baseline.nll + before, held_out.nll + after)
    else:
        held_out = trial.results(correction, factor, trims)
        deciding = trial.gain(baseline.nll, held_out.nll)
    gain, error = trial.gain(baseline.nll, held_out.nll)
    findings = {"gain": gain, "gain_interval": (gain - 1.96 * error, gain + 1.96 * error)}
    if not deciding.value > (1 + min(2.5, _DOUBT_GROUPS / len(np.unique(evidence.groups)))) * deciding.error + 1e-5:
        return task.fall_back(
            *notes, "The folds showed no gain beyond noise, so it fell back to one temperature.", **findings
        )
    parts = evidence.pooling, task.projection, evidence.gaussians, evidence.neighbourhood, perturbation
    changed = 0 if trial.keeps_class else np.mean((held_out.predicted != baseline.predicted).any(axis=1))
    scaler = kind(task.temperature, stack, trim, *parts)
    return task.fitted(scaler, *notes, held_out=held_out, changed=round(changed * len(task.rows.clean)), **findings)


def fit_adats(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, Adaptive) for task in tasks]


def fit_fused(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, Fused) for task in tasks]
