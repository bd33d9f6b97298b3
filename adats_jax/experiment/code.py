"""Which code made a result. Each stage's files have a digest, and it is part of the name of what the stage stores."""

import ast
import functools
import hashlib
import importlib.metadata
import json
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from adats_jax.experiment.backbones.own_module import module_class
from adats_jax.experiment.datasets.splits import BUNDLED
from adats_jax.experiment.settings import Settings
from adats_jax.experiment.tables.published import PAPER_DATASETS
from adats_jax.runtime.importing import is_import_path, users_files

PACKAGE = Path(__file__).parents[1]
_NETWORK_FILES = (
    "experiment/backbones/*.py",
    *(f"experiment/datasets/{name}.py" for name in ("builders", "digits", "glyphs", "images", "splits", "tfds_source")),
    "experiment/networks.py",
    "experiment/stages/train.py",
    "experiment/training/extraction.py",
)
# The bundled sets and the paper's come as opaque 8-bit arrays, so these files cannot change a network of theirs.
_IMAGE_READING_FILES = tuple(f"experiment/datasets/{name}.py" for name in ("decoding", "depth", "folder", "reader"))
_PLAIN_DATASETS = (*BUNDLED, *PAPER_DATASETS)
_CALIBRATING_FOLDERS = ("calibrators", "inputs", "metrics", "numerics", "paper", "runtime", "statistics")
# The files that can change what each stage makes. A stage also follows those before it.
STAGE_FILES = {
    "train": (
        *_NETWORK_FILES,
        "experiment/datasets/augmentation.py",
        *(f"experiment/training/{name}.py" for name in ("feed", "loop", "losses", "probe", "step")),
    ),
    "extract": (
        *_NETWORK_FILES,
        "experiment/datasets/*.py",
        "experiment/run_inputs.py",
        "experiment/stages/extract.py",
        "files/cache.py",
    ),
    "calibrate": (
        *(f"{folder}/**/*.py" for folder in _CALIBRATING_FOLDERS),
        *(f"experiment/{name}.py" for name in ("stages/calibrate", "plan", "settings")),
        "limits.py",
        "names.py",
    ),
    "evaluate": (
        "drift/*.py",  # The adapted methods are fitted as they are scored.
        "drift/monitoring/*.py",
        "evaluation/*.py",
        "experiment/stages/evaluate.py",
        "experiment/tables/published.py",
    ),
}
# These import TensorFlow or ONNX. A run that needs the first two imports them as it starts.
_SLOW_TO_IMPORT = ("builders", "tfds_source", "joining", "onnx", "onnx_graph", "onnx_inputs")


class Code(NamedTuple):
    """A digest for each stage."""

    train: str
    extract: str
    calibrate: str
    evaluate: str


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _meaning(node: Any) -> Any:
    """A syntax tree without its docstrings. Unlike `ast.dump`, it leaves out the empty fields of newer Pythons."""
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Raise):  # Rewording an error changes no result.
        return "Raise"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: _meaning(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return type(node).__name__, fields


@functools.cache
def _file_digest(path: Path) -> bytes:
    return hashlib.sha256(json.dumps(_meaning(ast.parse(path.read_bytes()))).encode()).digest()


def digest(files: Iterable[Path]) -> str:
    """A short hash of the code in these files. Comments, docstrings, error messages and formatting play no part."""
    return hashlib.sha256(b"".join(sorted(map(_file_digest, files)))).hexdigest()[:8]


@functools.cache
def matching_files(patterns: tuple[str, ...]) -> frozenset[Path]:
    """An editor's lock files, such as .#loop.py, are left out."""
    return frozenset(path for pattern in patterns for path in PACKAGE.glob(pattern) if path.stem.isidentifier())


@functools.cache
def _import_every_file() -> None:
    """Import the files of all stages now, so that the code that runs is the code whose digest is taken.

    Some would otherwise be imported hours into a run, with any edit that was made meanwhile.
    """
    for patterns in STAGE_FILES.values():
        for path in sorted(matching_files(patterns)):
            if path.stem != "__init__" and {path.stem, path.parent.name}.isdisjoint(_SLOW_TO_IMPORT):
                module = path.relative_to(PACKAGE.parent).with_suffix("")
                importlib.import_module(".".join(module.parts))


def current_code(settings: Settings) -> Code:
    """Each stage's digest, as at the first call. That is the code that this process runs, whatever is edited later."""
    commit()  # It is cached, so results name the commit that these digests are of.
    _import_every_file()
    files = {stage: matching_files(patterns) for stage, patterns in STAGE_FILES.items()}
    if settings.data.name not in _PLAIN_DATASETS:
        files["train"] |= matching_files(_IMAGE_READING_FILES)
    if is_import_path(settings.model.name):
        files["train"] |= users_files(module_class(settings.model.name))
    return Code(**{stage: digest(paths) for stage, paths in files.items()})


@functools.cache
def commit() -> str | None:
    """The git commit of this package, as at the first call.

    In a checkout it ends in -dirty if there are edits. Otherwise it is known only for an install from a git URL.
    """
    try:
        if (PACKAGE.parent / ".git").exists():
            describe = ["git", "-C", str(PACKAGE.parent), "describe", "--always", "--dirty", "--exclude=*"]
            return subprocess.run(describe, capture_output=True, text=True).stdout.strip() or None
        origin = json.loads(importlib.metadata.distribution("adats-jax").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    except (OSError, importlib.metadata.PackageNotFoundError):
        return None
