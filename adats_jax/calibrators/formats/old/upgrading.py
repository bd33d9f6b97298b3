"""The arrays of an earlier format, as today's would have them."""

import importlib
import re
from typing import Any

import numpy as np

# The kinds of scaler that a file's method no longer makes, and the modules that define them.
_MODULES_OF_KINDS = {
    "cross-fitted": ".vae_scaler",
    "adaptive": ".ridge_scaler",
    "fused": ".ridge_scaler",
    "stacked-temperature": ".ridge_scaler",
    "stacked-posterior": ".ridge_scaler",
    "linear": "...methods.baselines.linear",  # Here the method may be `auto`, which does not import it.
}
_ROUNDING = 1e-6  # The margin that formats 3 and 4 had built into a tracker's thresholds.
# Patterns in the paths of version 2, and what later versions have in their place.
_RENAMED_SINCE_2 = {
    r"^\+preparation/": "+preprocessing/",
    r"^\+decisions/": "+thresholds/",
    r"^\+reference/shares$": "+reference/class_shares",
    r"^\+reference/rows$": "+reference/effective_size",
    r"^\+reference/entropy_cut$": "+reference/entropy_threshold",
    r"^\+reference/below_cut$": "+reference/share_below_threshold",
    r"^\+reference/logits_have_size$": "+reference/has_raw_logits",
    r"^\+reference/novelty/units$": "+reference/novelty/scales",
    r"^(\+reference/\w+_view)/agreement$": r"\1/correlation",
    r"^(\+reference/\w+)_view/": r"\1_test/",
    r"stack/weights/sharp_bend$": "stack/weights/square_root",
    r"stack/weights/gentle_bend$": "stack/weights/eighth_root",
}


def _path_in_version_3(path: str) -> str:
    for pattern, replacement in _RENAMED_SINCE_2.items():
        path = re.sub(pattern, replacement, path)
    return path


def _with_tracked_tables(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Versions 3 and 4 hold a tracker's thresholds as one for each target, with 2 for one that cannot be met."""
    targets, for_sets, to_accept = (
        arrays.pop(f"+tracked/{name}") for name in ("targets", "set_thresholds", "accept_thresholds")
    )
    columns = {
        "score": for_sets / np.float32(1 - 10 * _ROUNDING),
        "label": 0 * targets,
        "coverage": targets,
        "class_coverage": 0 * targets,
        "confidence": to_accept + np.float32(_ROUNDING),
        "accuracy": targets * (to_accept < 2),
    }
    return arrays | {f"+tracked/thresholds/{name}": column for name, column in columns.items()}


def has_checksum(header: dict[str, Any]) -> bool:
    return header["version"] > 1


def upgraded_header(header: dict[str, Any]) -> dict[str, Any]:
    """Up to version 5, a file of two classes with no positive one flags the second."""
    is_binary = header["num_classes"] == 2 and not header.get("multilabel")
    if header["version"] <= 5 and is_binary and header.get("positive") is None:
        return header | {"positive": 1, "positive_is_assumed": True}
    return header


def upgraded(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Also defines the file's kind of scaler, if it is an old one. Such a scaler may have been saved again since."""
    if header["kind"] in _MODULES_OF_KINDS:
        importlib.import_module(_MODULES_OF_KINDS[header["kind"]], __package__)
    if header["version"] == 2:
        arrays = {_path_in_version_3(path): array for path, array in arrays.items()}
    if "+tracked/targets" in arrays:
        arrays = _with_tracked_tables(arrays)
    return arrays
