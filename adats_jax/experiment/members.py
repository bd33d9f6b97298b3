"""The folder of each network of a run. Its name follows the data, the settings and the code that train it."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from adats_jax.errors import InputError
from adats_jax.experiment import remote
from adats_jax.experiment.backbones.backbone import resolved_precision
from adats_jax.experiment.code import Code, current_code
from adats_jax.experiment.plan import Member, file_name, fingerprint, loss_label
from adats_jax.experiment.settings import Settings, TrainSettings
from adats_jax.experiment.training import cluster

_logger = logging.getLogger(__name__)


class NetworkSpec(NamedTuple):
    label: str
    identity: list[Any]  # Of the architecture.
    source: Any  # It identifies the training rows, and any weights from a file.
    mean: tuple[float, ...]
    std: tuple[float, ...]


def _training_identity(train: TrainSettings) -> dict[str, Any]:
    """Keys that play no part are left out, so that folders named before a key existed are still found."""
    is_used = {
        "clip_norm": train.clip_norm,
        "label_smoothing": train.label_smoothing,
        "focal_gamma": train.loss == "focal",
        "optimiser": train.optimiser != "sgd",
        "schedule": train.schedule != "milestones",
        "milestones": train.schedule == "milestones",
        "warmup": train.warmup,
    }
    return {key: value for key, value in dataclasses.asdict(train).items() if is_used.get(key, True)}


def _adopt(folder: epath.Path, code: Code) -> Code:
    """An earlier release's folder names no code. It counts as made by the code that first finds it."""
    record = folder.parent.parent / "adopted" / f"{folder.name}.json"
    if remote.exists(record):
        return Code(**json.loads(record.read_text()))
    if cluster.is_leader():
        remote.write_json(record, code._asdict())
    return code


def _plan_member(workdir: epath.Path, settings: Settings, network: NetworkSpec, seed: int) -> Member:
    model, code = settings.model, current_code(settings.model)
    train = None if model.weights else _training_identity(settings.train)
    precision = resolved_precision(model)

    def without_code(precision: str) -> epath.Path:
        key = fingerprint(network.source, [*network.identity, precision, network.mean, network.std], train)
        return workdir / "backbones" / file_name(f"{network.label}-{loss_label(settings)}-seed{seed}", key)

    def member(folder: epath.Path, trained_by: str, extracted_by: str = code.extract) -> Member:
        return Member(folder, seed, network.label, seed, trained_by, extracted_by)

    stem = without_code(precision)
    # By the digest of the code that trained each. Release 0.1.0 named a folder by the precision "auto" itself.
    found = {}
    for old in filter(remote.exists, (stem, without_code(model.precision))):
        adopted = _adopt(old, code)
        # Those releases rounded the statistics of batch normalisation to bfloat16, so such features are made again.
        keeps_features = adopted.extract == code.extract and precision == "float32"
        trained_by = "" if model.weights else adopted.train
        found[trained_by] = member(old, trained_by, "" if keeps_features else code.extract)
    if model.weights:
        return found.get("") or member(stem.with_name(f"{stem.name}-as-given"), "")
    for folder in remote.children(stem.parent):
        name, _, trained_by = folder.name.rpartition("-")
        if name == stem.name:
            found[trained_by] = member(folder, trained_by)

    if (wanted := model.trained_by or code.train) in found:
        return found[wanted]
    if wanted != code.train:
        raise InputError(
            f"config.model.trained_by is {wanted}, but no such code trained {stem.name} in {workdir}. "
            f"It was trained by: {', '.join(found) or 'none'}"
        )
    if found:
        _logger.warning(
            "The code that trains has changed, so %s starts afresh, beside the earlier one. To use that one, add %s.",
            stem.name,
            " or ".join(f"--config.model.trained_by={digest}" for digest in found),
        )
    return member(stem.with_name(f"{stem.name}-{code.train}"), code.train)


def plan_members(workdir: epath.Path, settings: Settings, networks: Sequence[NetworkSpec]) -> tuple[Member, ...]:
    return tuple(_plan_member(workdir, settings, network, seed) for network in networks for seed in settings.seeds)
