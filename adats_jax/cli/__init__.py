"""The `adats` command's arguments. Nothing heavy is imported until they have been parsed."""

import argparse
import logging
from collections.abc import Sequence

from adats_jax import __version__
from adats_jax.calibrators.methods import DEFAULT_METHOD, METHODS
from adats_jax.runtime.console import exit_status, show_progress

_FILES = """\
A file of outputs is an .npz, a .safetensors, a folder of .npy files, a feature cache, or a CSV or TSV.
It holds logits or probabilities, labels, and (for the best results) features, such as the input of the
classifier's last layer. In a table they are columns: label, logit_0, logit_1, ..., feature_0, ..."""
_METHODS = "methods:\n" + "\n".join(f"  {name:17}{method.description}" for name, method in METHODS.items())


def _commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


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
    group.add_argument("--class-names", type=_commas, metavar="A,B,...", help="the classes in column order")
    group.add_argument("--ignore-label", type=_label, default=-100, metavar="L", help="leave out these rows (-100)")


def _add_fitting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("calibration", help="outputs on labelled rows that the classifier was not trained on")
    parser.add_argument("--augmented", metavar="FILE", help="outputs on perturbed copies of the same rows, for shift")
    parser.add_argument("--seed", type=int, default=0, help="the same rows and seed give the same result (0)")


def _add_scoring(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bins", type=int, default=15, help="bins in each calibration error (15)")
    parser.add_argument("--json", action="store_true", help="print JSON, with scores as fractions")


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
        return added

    fit = command("fit", "fit a calibrator and save it", "calibration.npz -o model.adats", _FILES, _METHODS)
    _add_fitting(fit)
    fit.add_argument("-o", "--output", required=True, metavar="MODEL.adats", help="where to save the calibrator")
    fit.add_argument("--method", default=DEFAULT_METHOD, metavar="M", help="one of the methods below (%(default)s)")

    apply = command(
        "apply", "write calibrated probabilities; needs no labels", "model.adats test.npz -o out.npz", _FILES
    )
    apply.add_argument("calibrator", help="a file from adats fit")
    apply.add_argument("outputs", help="the classifier's outputs")
    apply.add_argument("-o", "--output", required=True, metavar="FILE", help="an .npz, .npy, .csv or .tsv file")

    also = "It also reads a table with the columns true_label, pred_label and confidence."
    evaluate = command("evaluate", "score a file's predictions", "test.npz --calibrator model.adats", _FILES, also)
    evaluate.add_argument("outputs", help="the classifier's outputs, with labels")
    evaluate.add_argument("--calibrator", metavar="MODEL.adats", help="calibrate before scoring")
    _add_scoring(evaluate)

    example = "calibration.npz test.npz --report report.html"
    compare = command("compare", "fit each method and say which, if any, to use", example, _FILES, _METHODS)
    _add_fitting(compare)
    compare.add_argument("tests", nargs="*", default=[], help="files to score on; without one, it cross-validates")
    compare.add_argument("--report", metavar="FILE.html", help="also write a page with figures")
    compare.add_argument("--methods", type=_commas, metavar="M,M", help="only these methods")
    compare.add_argument(
        "--target-accuracy", type=float, metavar="A", help="for the confidence threshold, such as 0.95"
    )
    _add_scoring(compare)

    export = command("export", "write a calibrator as an ONNX model", "model.adats -o model.onnx")
    export.add_argument("calibrator", help="a file from adats fit")
    export.add_argument("-o", "--output", required=True, metavar="MODEL.onnx", help="where to write the model")

    for reading in (fit, apply, evaluate, compare):
        _add_reading(reading)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags, rest = parser.parse_known_args(arguments)
    if rest and (flags.command != "compare" or any(item.startswith("-") for item in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse loses test files that come after a flag.
        flags.tests = [*flags.tests, *rest]
    show_progress(logging.WARNING if flags.quiet else logging.DEBUG)

    def run() -> None:
        from adats_jax.cli import commands
        from adats_jax.runtime.compilation import use_persistent_cache

        use_persistent_cache()
        getattr(commands, flags.command)(flags)

    return exit_status(run)
