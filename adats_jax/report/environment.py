"""The versions and devices behind a result."""

import contextlib
import importlib.metadata
import platform

import jax

from adats_jax.version import __version__


def describe_environment() -> dict[str, str]:
    described = {"adats-jax": __version__, "python": platform.python_version()}
    for package in ("jax", "flax", "optax", "numpy", "orbax-checkpoint", "tensorflow-datasets"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            described[package] = importlib.metadata.version(package)
    described["devices"] = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    described["processes"] = str(jax.process_count())
    return described
