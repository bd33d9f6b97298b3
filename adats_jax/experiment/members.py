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
    identity: list[Any]  # It identifies the architecture.
    source: Any  # It identifies the training rows, and any weights from a file.
    mean: tuple[float, ...]
    std: tuple[float, ...]


def _training_identity(train: TrainSettings) -> dict[str, Any]:
    """The training settings that go into a folder's name.

    Keys that play no part are left out, so that folders named before a key existed are still found.
    """
    is_used = {
        "clip_norm": train.clip_norm,
        "label_smoothing": train.label_smoothing,
        "focal_gamma": train.loss == "focal",
        "optimiser": train.optimiser != "sgd",
        "schedule": train.schedule != "milestones",
        "milestones": train.schedule == "milestones",
        "warmup": train.warmup,
        "probe_head": train.probe_head,
    }
    return {key: value for key, value in dataclasses.asdict(train).items() if is_used.get(key, True)}


def _adopt(folder: epath.Path, code: Code) -> Code:
    """The code digests for a folder of an earlier release, whose name has none.

    Such a folder counts as made by the code that first finds it, and that is recorded.
    """
    record = folder.parent.parent / "adopted" / f"{folder.name}.json"
    if remote.exists(record):
        return Code(**json.loads(record.read_text()))
    if cluster.is_leader():
        remote.write_json(record, code._asdict())
    return code


def _name_without_code(settings: Settings, network: NetworkSpec, seed: int, precision: str) -> str:
    train = None if settings.model.weights else _training_identity(settings.train)
    key = fingerprint(network.source, [*network.identity, precision, network.mean, network.std], train)
    return file_name(f"{network.label}-{loss_label(settings)}-seed{seed}", key)


def _stored_members(new: Member, old_names: Sequence[str], code: Code, precision: str) -> dict[str, Member]:
    """The folders that differ from `new` at most in the code that trained them, by the digest of that code."""
    name = old_names[0]
    stored = {}
    for folder in remote.children(new.folder.parent):
        if folder.name in old_names:
            adopted = _adopt(folder, code)
            # Those releases rounded the statistics of batch normalisation to bfloat16, so such features are made again.
            keeps_features = adopted.extract == code.extract and precision == "float32"
            trained_by = adopted.train if new.trained_by else ""
            extracted_by = "" if keeps_features else code.extract
            stored[trained_by] = dataclasses.replace(
                new, folder=folder, trained_by=trained_by, extracted_by=extracted_by
            )
        elif folder.name.startswith(f"{name}-") and new.trained_by:
            trained_by = folder.name.removeprefix(f"{name}-")
            stored[trained_by] = dataclasses.replace(new, folder=folder, trained_by=trained_by)
    return stored


def _plan_member(workdir: epath.Path, settings: Settings, network: NetworkSpec, seed: int) -> Member:
    model = settings.model
    code = current_code(settings.model)
    precision = resolved_precision(settings.model)
    name = _name_without_code(settings, network, seed, precision)
    # Release 0.1.0 named a folder by the precision "auto" itself.
    oldest_name = _name_without_code(settings, network, seed, model.precision)
    trained_by = "" if model.weights else code.train
    folder = workdir / "backbones" / f"{name}-{trained_by or 'as-given'}"
    new = Member(folder, seed, backbone=network.label, fit_seed=seed, trained_by=trained_by, extracted_by=code.extract)
    stored = _stored_members(new, (name, oldest_name), code, precision)

    wanted = model.trained_by or trained_by
    if wanted in stored:
        return stored[wanted]
    if wanted != trained_by:
        raise InputError(
            f"config.model.trained_by is {wanted}, but no such code trained {name} in {workdir}. "
            f"It was trained by: {', '.join(stored) or 'none'}"
        )
    if stored:
        _logger.warning(
            "The code that trains has changed, so %s starts afresh, beside the earlier one. To use that one, add %s.",
            name,
            " or ".join(f"--config.model.trained_by={digest}" for digest in stored),
        )
    return new


def plan_members(workdir: epath.Path, settings: Settings, networks: Sequence[NetworkSpec]) -> tuple[Member, ...]:
    return tuple(_plan_member(workdir, settings, network, seed) for network in networks for seed in settings.seeds)
