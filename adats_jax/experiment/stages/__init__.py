"""The stages of a run: train, extract, calibrate, evaluate and report. Each does only what its plan lacks."""

import logging

_logger = logging.getLogger(__name__)


def announce_stage(stage: str, to_do: int, total: int) -> None:
    _logger.info("%s: %s", stage, f"{to_do} of {total} to do" if to_do else f"reusing all {total}")
