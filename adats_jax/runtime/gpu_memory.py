"""Sharing a GPU with the user's classifier."""

import os


def allocate_as_needed() -> None:
    """JAX would take 75% of a GPU's memory when it starts. This has no effect once it has, or if the user chose."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
