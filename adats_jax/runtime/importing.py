"""A user's own code, named by an import path such as `my_package.models:MyNet`."""

import ast
import hashlib
import inspect
import os
import pkgutil
import re
import sys
import traceback
import uuid
from pathlib import Path
from typing import Any

from adats_jax.errors import InputError

_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "adats_jax"}
_THIS_RUN = uuid.uuid4().hex


def is_import_path(name: Any) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", name) is not None


def describe_error(error: Exception) -> str:
    """With the last line of the user's own code that it passed through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not _LIBRARY_FOLDERS & set(Path(frame.filename).parts)
        and not frame.filename.startswith(("<", os.path.dirname(os.__file__)))
    ]
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {error}"


def resolve(path: str) -> Any:
    """The current folder is searched too, as `python -m` does and an installed command does not."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # Importing runs the user's code.
        raise InputError(f"{path} could not be imported ({describe_error(error)})") from error


def source_digest(definition: Any) -> str:
    """It changes with the code of the file that defines a class or a function, and not with its comments."""
    try:
        source = Path(inspect.getfile(inspect.unwrap(definition))).read_bytes()
    except (OSError, TypeError):
        return _THIS_RUN  # Nothing shows that it is unchanged, so nothing from an earlier run is reused.
    return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()
