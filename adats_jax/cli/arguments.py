"""The `adats` command's arguments."""

import argparse
from collections.abc import Sequence
from typing import Any

from adats_jax import __version__
from adats_jax.calibrators.methods import DEFAULT_METHOD, METHODS, Option
from adats_jax.limits import DEFAULT_BINS, DEFAULT_COVERAGE, DEFAULT_RECALL, IGNORE_LABEL, KEPT_DAYS

_FILES = """\
A file of outputs is an .npz, a .safetensors, a folder of .npy files, a feature cache, or a table: CSV, TSV,
Parquet, Feather or JSON Lines. - is standard input.
It holds logits or probabilities, labels, and (for the best results) features, such as the input of the
classifier's last layer. In a table they are columns: label, logit_0, logit_1, ..., feature_0, ..."""
_METHODS = "methods:\n" + "\n".join(f"  {name:17}{method.description}" for name, method in METHODS.items())


def method_options() -> dict[str, dict[str, Option]]:
    """Each option, and the methods that take it."""
    options: dict[str, dict[str, Option]] = {}
    for method, entry in METHODS.items():
        for name, option in entry.options.items():
            options.setdefault(name, {})[method] = option
    return options


def _commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def widths(text: str) -> tuple[int, ...]:
    """Parse layer widths such as 64,32. argparse shows this function's name in its error: "invalid widths value"."""
    return tuple(map(int, text.split(",")))


def _flag_for(option: Option) -> dict[str, Any]:
    """The arguments of `add_argument` that suit the type of a method's option."""
    if isinstance(option.default, bool):
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(option.default, tuple):
        return {"type": widths, "metavar": "N,N,..."}
    return {"type": type(option.default), "metavar": "N"}


def _label(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reading files", "A NAME for columns is a prefix, a pattern with *, or a list a,b,c."
    )
    scores = group.add_mutually_exclusive_group()
    scores.add_argument("--logits", metavar="NAME", help="the array or columns of logits")
    scores.add_argument("--probabilities", metavar="NAME", help="the array or columns of probabilities")
    group.add_argument("--labels", metavar="NAME", help="the array or column of labels")
    group.add_argument("--features", metavar="NAME", help="the array or columns of features")
    group.add_argument("--predicted", metavar="NAME", help="the array or column of predicted classes")
    group.add_argument(
        "--probability-of", metavar="CLASS", help="what a lone column of scores is of: a class, or 'predicted'"
    )
    group.add_argument("--class-names", type=_commas, metavar="A,B,...", help="the classes in column order")
    group.add_argument(
        "--label-names", type=_commas, metavar="A,B,...", help="the classes that the labels 0, 1, ... stand for"
    )
    group.add_argument(
        "--trust-labels", action="store_true", help="go on even if the labels seem not to match the scores"
    )
    group.add_argument(
        "--ignore-label", type=_label, default=IGNORE_LABEL, metavar="L", help="leave out these rows (%(default)s)"
    )


def _add_weights(parser: argparse.ArgumentParser, is_fit: bool = False) -> None:
    """Only a fit tells counts from weights. A mean over the rows is the same for both."""
    flags = ["--weights"] if is_fit else ["--weights", "--counts"]
    parser.add_argument(*flags, metavar="COLUMN", help="how much each row counts")
    if is_fit:
        parser.add_argument("--counts", metavar="COLUMN", help="how many equal rows each one stands for")


def _add_groups(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--groups", metavar="COLUMN", help="an id shared by rows that are not independent")


def _add_task(parser: argparse.ArgumentParser, is_fit: bool = False) -> None:
    _add_weights(parser, is_fit)
    parser.add_argument("--multilabel", action="store_true", help="each column of scores is a yes or no of its own")


def _add_positive(parser: Any, purpose: str = "the positive class; by default 1, true or yes, or a rare one") -> None:
    parser.add_argument("--positive", type=_label, metavar="CLASS", help=purpose)


def _add_costs(parser: Any, purpose: str) -> None:
    parser.add_argument(
        "--costs",
        metavar="'0,1;20,0'",
        help=f"{purpose}: a row for each true class, a cost for each action; or by name, 'ok=0,1;fraud=20,0'",
    )


def _add_decisions(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("more outputs")
    group.add_argument("--coverage", type=float, metavar="C", help="sets that hold the true class this often, as 0.95")
    group.add_argument("--per-class", action="store_true", help="keep that coverage within each class")
    group.add_argument("--accuracy", type=float, metavar="A", help="which rows to answer, for this accuracy, as 0.99")
    group.add_argument("--novelty", action="store_true", help="the share of calibration rows that are more typical")
    _add_costs(group, "the action of least expected cost")
    target = group.add_mutually_exclusive_group()
    target.add_argument("--precision", type=float, metavar="P", help="flag rows, of which this share are positive")
    target.add_argument("--recall", type=float, metavar="R", help="flag this share of the positive rows")
    target.add_argument("--share", type=float, metavar="S", help="flag at most this share of all rows, as 0.01")
    _add_positive(group, "the class to flag, if not the one that the calibrator remembers")


def _add_fitting(parser: argparse.ArgumentParser) -> None:
    _add_task(parser, is_fit=True)
    _add_groups(parser)
    parser.add_argument("calibration", help="outputs on labelled rows that the classifier was not trained on")
    parser.add_argument("--augmented", metavar="FILE", help="outputs on the same rows, perturbed, for covariate shift")
    parser.add_argument("--class-shares", metavar="S,S,...", help="those of deployment, if these rows were resampled")
    parser.add_argument("--seed", type=int, default=0, help="the same rows and seed give the same result (0)")
    parser.add_argument(
        "--store-features",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="gain a few percent by keeping single rows in the calibrator, where anyone can read them (off)",
    )
    _add_positive(parser)


def _add_scoring(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by", metavar="COLUMN", help="score each segment apart, and name those that are off")
    parser.add_argument("--bins", type=int, default=DEFAULT_BINS, help="bins in each calibration error (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON, with scores as fractions")


def _add_tracking(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="where the tracker keeps its store")
    steps = parser.add_argument_group("steps", "They run in this order, and running one again changes nothing.")
    steps.add_argument("--start", metavar="MODEL.adats", help="begin with this calibrator")
    steps.add_argument("--remove", metavar="DATE|N", help="forget a period that was recorded by mistake")
    steps.add_argument("--rows", metavar="FILE", help="record the outputs that current.adats has served")
    steps.add_argument("--outcomes", metavar="FILE", help="learn from ids and their labels; a label may be empty")
    steps.add_argument("--switch", metavar="MODEL.adats", help="go on with the calibrator of a retrained classifier")
    steps.add_argument("--ask", type=int, metavar="N", help="choose the N rows most worth labelling")
    parser.add_argument("--coverage", type=float, metavar="C", help=f"of the sets, with --start ({DEFAULT_COVERAGE})")
    parser.add_argument("--recall", type=float, metavar="R", help=f"of the flags, with --start ({DEFAULT_RECALL})")
    parser.add_argument("--expire-after", type=int, metavar="N", help=f"keep rows for N periods, not {KEPT_DAYS} days")
    parser.add_argument("--settles-after", type=int, metavar="N", help="a label is final after N periods; 0 is at once")
    parser.add_argument("--id", default="id", metavar="COLUMN", help="a name that no other row ever has (%(default)s)")
    parser.add_argument("--period", metavar="DATE|N|COLUMN", help="when the rows were served (today)")
    parser.add_argument("--by", metavar="COLUMN", help="each row's segment, which the history then reports apart")
    _add_groups(parser)
    parser.add_argument("--propensity", metavar="COLUMN", help="each outcome's chance of getting its label")
    parser.add_argument("-o", "--output", metavar="FILE", help="for --ask: a .csv, .tsv or .parquet file to fill in")
    parser.add_argument("--json", action="store_true", help="print the history as a list, with an object a period")
    parser.add_argument("--report", metavar="FILE.html", help="also write the history as a page with figures")
    parser.add_argument("--fail-on-drift", action="store_true", help="exit with status 3 if the last period drifted")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "adats",
        description="Calibrate a classifier's probabilities, and check that it helped.",
        epilog=f"{_FILES}\n\nStart with: adats compare calibration.npz test.npz --report report.html",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"adats-jax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str, *notes: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=summary,
            description=f"{summary.capitalize()}.",
            epilog="\n\n".join([*notes, f"example:\n  adats {name} {example}"]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        added.add_argument("-q", "--quiet", action="store_true", help="show no progress")
        added.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="first import a module that defines a method of your own",
        )
        return added

    fit = command("fit", "fit a calibrator and save it", "calibration.npz -o model.adats", _FILES, _METHODS)
    _add_fitting(fit)
    fit.add_argument("-o", "--output", required=True, metavar="MODEL.adats", help="where to save the calibrator")
    fit.add_argument("--method", default=DEFAULT_METHOD, metavar="M", help="one of the methods below (%(default)s)")
    for name, uses in method_options().items():
        described = "; ".join(f"{method}: {option.help} ({option.default})" for method, option in uses.items())
        first_use = next(iter(uses.values()))
        fit.add_argument(f"--{name.replace('_', '-')}", help=described, **_flag_for(first_use))

    apply = command(
        "apply", "write calibrated probabilities; needs no labels", "model.adats test.npz -o out.npz", _FILES
    )
    apply.add_argument("calibrator", help="a file from adats fit")
    apply.add_argument("outputs", help="the classifier's outputs")
    apply.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="an .npz, .npy, .csv, .tsv or .parquet file"
    )
    apply.add_argument("--keep", type=_commas, action="extend", default=[], metavar="A,B", help="columns to carry over")
    _add_decisions(apply)

    also = "It also reads a table that has only each row's label, predicted class and confidence."
    evaluate = command("evaluate", "score a file's predictions", "test.npz --calibrator model.adats", _FILES, also)
    evaluate.add_argument("outputs", help="the classifier's outputs, with labels")
    evaluate.add_argument("--calibrator", metavar="MODEL.adats", help="calibrate before scoring")
    _add_task(evaluate)
    _add_groups(evaluate)
    _add_positive(evaluate)
    _add_scoring(evaluate)

    example = "calibration.npz test.npz --report report.html"
    compare = command("compare", "fit each method and say which, if any, to use", example, _FILES, _METHODS)
    _add_fitting(compare)
    compare.add_argument("tests", nargs="*", default=[], help="files to score on, or to monitor if they have no labels")
    compare.add_argument("--report", metavar="FILE.html", help="also write a page with figures")
    compare.add_argument(
        "--methods",
        type=_commas,
        metavar="M,M",
        help="from those below, or your own as package:function; adats-paper and the baselines run only if named",
    )
    compare.add_argument("--ood", metavar="FILE", help="outputs on rows of no known class, to score their detection")
    compare.add_argument("--figures", metavar="DIR", help="also write each figure as PDF and each table as LaTeX")
    compare.add_argument("--save", metavar="MODEL.adats", help="also write the recommended calibrator")
    compare.add_argument("--latents", action="store_true", help="add a t-SNE map to the report")
    compare.add_argument(
        "--target-accuracy", type=float, metavar="A", help="for the confidence threshold, such as 0.95"
    )
    _add_costs(compare, "also score decisions")
    compare.set_defaults(predictions=None)
    _add_scoring(compare)

    export = command("export", "write a calibrator as an ONNX model", "model.adats -o model.onnx")
    export.add_argument("calibrator", help="a file from adats fit")
    export.add_argument("-o", "--output", required=True, metavar="MODEL.onnx", help="where to write the model")
    taken = export.add_argument_group("its inputs; by default, logits and one matrix of features")
    taken.add_argument("--as-fitted", action="store_true", help="those of the fit, with each column by name")
    taken.add_argument("--classifier", metavar="MODEL.onnx", help="those of this model, which it then includes")
    taken.add_argument("--scores-from", metavar="TENSOR", help="the classifier's scores, if an error asks")
    taken.add_argument("--features-from", metavar="TENSOR", help="the same for its features, or the word inputs")
    _add_decisions(export)

    show = command("show", "say what a saved calibrator is, and what it needs", "model.adats")
    show.add_argument("calibrator", help="a file from adats fit")

    also = "It uses labels only if --labels names them; a row may then leave its label empty."
    monitor = command(
        "monitor", "say whether new rows have drifted", "model.adats monday.npz tuesday.npz", _FILES, also
    )
    adapt = command(
        "adapt", "save a calibrator adapted to drifted rows", "model.adats new.npz -o new.adats", _FILES, also
    )
    for added, count in ((monitor, "+"), (adapt, None)):
        added.add_argument("calibrator", help="a file from adats fit")
        added.add_argument("outputs", nargs=count, help="the classifier's outputs on new rows")  # type: ignore[arg-type]
        added.add_argument("--class-shares", metavar="same|S,S,...", help="the true class shares, if you know them")
        _add_groups(added)
        _add_weights(added)
    monitor.add_argument("--json", action="store_true", help="print a JSON list, with an object for each file")
    monitor.add_argument("--report", metavar="FILE.html", help="also write a page with a figure")
    monitor.add_argument("--fail-on-drift", action="store_true", help="exit with status 3 if any file has drifted")
    adapt.add_argument("-o", "--output", required=True, metavar="MODEL.adats", help="where to save the new calibrator")

    also = "FOLDER/current.adats is always the calibrator to serve. With no step to take, it prints the history."
    example = "tracked --start model.adats --rows today.parquet --period 2026-03-01 --outcomes late.csv"
    track = command("track", "keep a calibrator right as late labels arrive", example, _FILES, also)
    _add_tracking(track)

    for reading in (fit, apply, evaluate, compare, monitor, adapt, track):
        _add_reading(reading)
    return parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    flags, rest = parser.parse_known_args(arguments)
    if not rest:
        return flags
    # argparse leaves over any files that come after a flag. They belong to the command's list of files, if it has one.
    list_of_files = {"compare": "tests", "monitor": "outputs"}.get(flags.command)
    has_unknown_flag = any(item.startswith("-") and item != "-" for item in rest)
    if list_of_files is None or has_unknown_flag:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    setattr(flags, list_of_files, [*getattr(flags, list_of_files), *rest])
    return flags
