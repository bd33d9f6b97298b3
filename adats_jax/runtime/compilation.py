"""Compiler settings: the persistent cache, which only the two commands switch on, and a few options."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.sharding import Mesh


@contextlib.contextmanager
def default_settings(double_precision: bool = False) -> Iterator[None]:
    """Run with fixed JAX settings, so that a user's own cannot change a fit or a score."""
    with jax.enable_x64(double_precision), jax.numpy_rank_promotion("allow"):
        yield


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "adats-jax"


def use_persistent_cache(is_alone: bool = True) -> None:
    """Keep compiled programs on disk between runs, unless the user has set up a cache already.

    `is_alone` is False in a cluster, which gets no cache. Only process 0 would write one, so it alone would skip
    compiling, and leave the others waiting.
    """
    if not is_alone or jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = user_cache() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home costs time, and nothing else.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def forget_compiled(program: str) -> bool:
    """Delete a program's entries from our own cache. JAX never replaces one that a full disk cut short."""
    folder = user_cache() / "compiled"
    if jax.config.values["jax_compilation_cache_dir"] != str(folder):
        return False
    for entry in folder.glob(f"{glob.escape(program)}*"):
        with contextlib.suppress(OSError):
            entry.unlink()
    return True


def convolution_options(mesh: Mesh) -> dict[str, str] | None:
    """Compiler options for a convolutional network on a CPU; None on other devices.

    YNNPACK sums several times faster than XLA's older kernels, but its convolutions are slower, so it gets only sums.
    """
    if not isinstance(mesh, Mesh) or mesh.devices.flat[0].platform != "cpu":
        return None
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None  # The option is experimental, and this release lacks it.
    return options
