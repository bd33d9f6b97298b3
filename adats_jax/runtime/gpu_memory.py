"""Sharing a GPU with the user's classifier."""

import os


def allocate_as_needed() -> None:
    """Stop JAX from taking 75% of a GPU's memory when it starts.

    This has no effect once JAX has started, or if the user has set the variable.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
