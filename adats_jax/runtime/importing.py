"""A user's own code, named by an import path such as `my_package.models:MyNet`."""

import ast
import hashlib
import importlib.util
import inspect
import os
import pkgutil
import re
import sys
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adats_jax.errors import InputError

_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "adats_jax"}
_THIS_RUN = uuid.uuid4().hex


def is_import_path(name: Any) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", name) is not None


def _is_users(file: str) -> bool:
    """Whether a file is the user's own, and not part of Python, of an installed library or of this package."""
    return not _LIBRARY_FOLDERS & set(Path(file).parts) and not file.startswith(("<", os.path.dirname(os.__file__)))


def describe_error(error: Exception) -> str:
    """The error's type and message, with the last line of the user's own code that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {error}"


def resolve(path: str) -> Any:
    """Import the object that `path` names.

    The current folder is searched too. `python -m` does that by itself, but an installed command does not.
    """
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # Importing runs the user's code.
        raise InputError(f"{path} could not be imported ({describe_error(error)})") from error


def _imported_names(file: Path, package: str | None) -> Iterator[str]:
    """What a file's import statements name. Some of these are modules, and others are names within one."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def users_files(definition: Any) -> set[Path]:
    """The file of a class or a function, and all that it imports in turn, apart from installed libraries."""
    files = set[Path]()
    names = [definition.__module__]
    while names:
        module = sys.modules.get(names.pop())
        file = Path(getattr(module, "__file__", None) or "")
        is_source = file.suffix == ".py" and file.is_file()
        if module and is_source and _is_users(str(file)) and file not in files:
            files.add(file)
            names += _imported_names(file, module.__package__)
    return files


def source_digest(definition: Any) -> str:
    """A hash of the file that defines a class or a function. It changes with the code, and not with comments."""
    try:
        source = Path(inspect.getfile(inspect.unwrap(definition))).read_bytes()
    except (OSError, TypeError):
        return _THIS_RUN  # Nothing shows that it is unchanged, so nothing from an earlier run is reused.
    return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()
