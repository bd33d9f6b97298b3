"""JAX's persistent compilation cache, which the two commands switch on and the library leaves alone."""

import os
from pathlib import Path

import jax


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "adats-jax"


def use_persistent_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = user_cache() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home costs time, and nothing else.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
