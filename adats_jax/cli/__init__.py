"""The `adats` command. Nothing heavy is imported until its arguments have been parsed."""

import importlib
import logging
from collections.abc import Sequence

from adats_jax.cli.arguments import parse
from adats_jax.runtime.console import TERMINATED, exit_status, show_progress
from adats_jax.runtime.gpu_memory import allocate_as_needed
from adats_jax.runtime.importing import resolve
from adats_jax.runtime.preemption import Preempted, stop_at_once

_HOMES = {"monitor": "monitor", "adapt": "monitor", "apply": "apply", "track": "track"}


def main(arguments: Sequence[str] | None = None) -> int:
    flags = parse(arguments)
    show_progress(logging.WARNING if flags.quiet else logging.INFO)

    def run() -> int | None:
        from adats_jax.runtime.compilation import use_persistent_cache

        allocate_as_needed()
        use_persistent_cache()
        for name in flags.imports:
            resolve(name)
        module = importlib.import_module(f"{__name__}.{_HOMES.get(flags.command, 'commands')}")
        return getattr(module, flags.command)(flags)

    try:
        with stop_at_once(on_interrupt=False):  # As an exception, SIGTERM removes a half-written file on its way out.
            return exit_status(run)
    except Preempted:
        return TERMINATED
