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

from adats_jax.experiment.backbones.own import module_class
from adats_jax.experiment.settings import ModelSettings
from adats_jax.runtime.importing import is_import_path, users_files

PACKAGE = Path(__file__).parents[1]
# The files that can change what each stage makes. A stage also follows those before it.
STAGE_FILES = {
    "train": (
        "experiment/backbones/*.py",
        "experiment/datasets/*.py",
        "experiment/training/feed.py",
        "experiment/training/loop.py",
        "experiment/training/losses.py",
        "experiment/training/optimiser.py",
        "experiment/training/step.py",
    ),
    "extract": (
        "experiment/backbones/*.py",
        "experiment/datasets/*.py",
        "experiment/inputs.py",
        "experiment/training/extraction.py",
    ),
    "calibrate": (
        "calibrators/**/*.py",
        "experiment/plan.py",
        "experiment/stages.py",
        "inputs/*.py",
        "limits.py",
        "metrics/*.py",
        "monitoring/*.py",
        "numerics/*.py",
        "runtime/*.py",
    ),
    "evaluate": ("evaluation/*.py", "experiment/scoring.py"),
}
_ONLY_FOR_EVALUATION = ("corruptions.py", "unseen.py")  # Editing a corruption must not cost a training run.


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
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: _meaning(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return type(node).__name__, fields


@functools.cache  # A process runs the code that it started with, whatever is edited meanwhile.
def _file_digest(path: Path) -> bytes:
    return hashlib.sha256(json.dumps(_meaning(ast.parse(path.read_bytes()))).encode()).digest()


def digest(files: Iterable[Path]) -> str:
    """Comments, docstrings and formatting play no part."""
    return hashlib.sha256(b"".join(sorted(map(_file_digest, files)))).hexdigest()[:8]


@functools.cache
def stage_files(stage: str) -> tuple[Path, ...]:
    files = (path for pattern in STAGE_FILES[stage] for path in PACKAGE.glob(pattern))
    is_left_out = {"train": _ONLY_FOR_EVALUATION}.get(stage, ())
    return tuple(path for path in files if path.name not in is_left_out and not path.name.startswith("."))


def current_code(model: ModelSettings) -> Code:
    own_model = users_files(module_class(model.name)) if is_import_path(model.name) else set()
    return Code(digest({*stage_files("train"), *own_model}), *(digest(stage_files(one)) for one in Code._fields[1:]))


@functools.cache
def commit() -> str | None:
    """That of the checkout, with -dirty if it has edits; or that of an install from a git URL."""
    try:
        if (PACKAGE.parent / ".git").exists():
            describe = ["git", "-C", str(PACKAGE.parent), "describe", "--always", "--dirty", "--exclude=*"]
            return subprocess.run(describe, capture_output=True, text=True).stdout.strip() or None
        origin = json.loads(importlib.metadata.distribution("adats-jax").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    except (OSError, importlib.metadata.PackageNotFoundError):
        return None
