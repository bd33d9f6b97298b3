"""`compare`: it reads the files, has `evaluation/` fit and score each method, and writes the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from adats_jax.calibrators.calibrator import Shares
from adats_jax.comparison.options import FilePath, Options
from adats_jax.comparison.result import Comparison
from adats_jax.comparison.running import run_comparison
from adats_jax.files.loading import Data, Reader
from adats_jax.files.roles import Names
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.meaning.classes import check_class_names
from adats_jax.inputs.per_class import Costs
from adats_jax.limits import DEFAULT_BINS, IGNORE_LABEL


def compare(
    calibration: Data,
    *tests: Data,
    methods: Sequence[str] | None = None,
    augmented: Data | None = None,
    report: FilePath | None = None,
    save: FilePath | None = None,
    latents: bool = False,
    bins: int = DEFAULT_BINS,
    seed: int = 0,
    target_accuracy: float | None = None,
    class_names: Values | None = None,
    ignore_label: int | str | None = IGNORE_LABEL,
    features: str | Sequence[str] | None = None,
    groups: str | Values | None = None,
    sample_weight: str | Values | None = None,
    multilabel: bool = False,
    predictions: Mapping[str, Values] | None = None,
    ood: Data | None = None,
    figures: FilePath | None = None,
    by: str | Values | None = None,
    costs: Costs | None = None,
    class_shares: Shares = None,
    positive: int | str | None = None,
    probability_of: int | str | None = None,
    counts: str | Values | None = None,
    trust_labels: bool = False,
    store_features: bool = False,
) -> Comparison:
    """Fit each method, and test whether it beats one temperature, by a paired bootstrap over groups of rows.

    Args:
        calibration: a file, a DataFrame, or a mapping with `logits` (or `probabilities`), `labels` and perhaps
            `features`, `groups` and `sample_weight`.
        *tests: more of the same. The first with labels decides the verdict, and without one it cross-validates.
            Those without labels are monitored.
        methods: the methods to try, which may be your own, as `package:function`. By default, `auto`,
            `adats` and both temperatures; `vector` up to 100 classes; and `isotonic` for two.
        augmented: outputs on the calibration rows after data augmentation. Adds the `+augmented` methods.
        report: where to write an HTML page with figures.
        save: where to write the recommended calibrator, fitted on all calibration rows.
        latents: add a t-SNE map to the report, which takes a while.
        bins: the number of bins in each calibration error.
        seed: for the fits, the folds and the bootstrap.
        target_accuracy: the accuracy that the confidence thresholds aim for; by default, half the errors or fewer.
        class_names: the classes, in column order.
        ignore_label: rows with this label are left out.
        features: a table's columns of features, if they lack a usual prefix: a prefix, a pattern or a list.
        groups: as for `fit`: the name of a column of every set, or values for the calibration rows.
        sample_weight: the same, for weights.
        multilabel: as for `fit`.
        predictions: probabilities from elsewhere, by name, for every row of the first labelled test set, in the
            calibration rows' class order. They are scored beside the methods, and never recommended.
        ood: outputs on rows of no known class. Adds each method's AUROC and FPR at 95% for telling them from
            the first labelled test set.
        figures: a folder in which to write each figure as PDF and each table as LaTeX.
        by: segments to score apart, in the first labelled test set or else the calibration rows: the name of a
            column, or a value for each row. One of under five rows is left out.
        costs: as for `Calibrator.decide`. Adds what each method's decisions cost.
        class_shares: as for `fit`. They weight the calibration rows, and no test set.
        positive: as for `fit`. The binary scores and figures are of that class.
        probability_of: as for `fit`, for every set. It may also be `"predicted"`, beside a column of predicted classes.
        counts: as for `fit`, and given as `groups` are.
        trust_labels: as for `fit`.
        store_features: as for `fit`.

    Returns:
        The verdict and the tables; print it.

    Examples:
        >>> rows = {"logits": logits, "labels": labels, "features": features}
        >>> compare(rows, methods=["adats"]).recommended
        'adats'
    """
    given = {"groups": groups, "sample_weight": sample_weight, "counts": counts, "by": by}
    named: Any = {role: value for role, value in given.items() if isinstance(value, str)}
    listed = features if features is None or isinstance(features, str) else tuple(features)
    names = Names(features=listed, probability_of=None if probability_of is None else str(probability_of), **named)
    reader = Reader(names, check_class_names(class_names), ignore_label, multilabel, trust_labels)
    arrays = {role: value for role, value in given.items() if value is not None and role not in named}
    options = Options(
        methods=methods,
        augmented=augmented,
        report=report,
        save=save,
        latents=latents,
        bins=bins,
        seed=seed,
        target_accuracy=target_accuracy,
        ood=ood,
        figures=figures,
        predictions=predictions,
        costs=costs,
        store_features=store_features,
    )
    return run_comparison(
        reader, calibration, tests, options, lambda _: None, class_shares=class_shares, positive=positive, **arrays
    )
