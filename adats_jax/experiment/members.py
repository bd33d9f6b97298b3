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

    Keys that play no part are left out, so that a change of one trains nothing again.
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


def _adopt(new: Member, folder: epath.Path, code: Code, precision: str) -> Member:
    """The member in a folder whose name has no digest. It counts as made by the code that first finds it."""
    record = folder.parent.parent / "adopted" / f"{folder.name}.json"
    adopted = code
    if remote.exists(record):
        adopted = Code(**json.loads(record.read_text()))
    elif cluster.is_leader():
        remote.write_json(record, code._asdict())
    # In bfloat16, its features have rounded statistics of batch normalisation, so they are made again.
    keeps_features = adopted.extract == code.extract and precision == "float32"
    return dataclasses.replace(
        new,
        folder=folder,
        trained_by=adopted.train if new.trained_by else "",
        extracted_by="" if keeps_features else code.extract,
    )


def _name_without_code(settings: Settings, network: NetworkSpec, seed: int, precision: str) -> str:
    train = None if settings.model.weights else _training_identity(settings.train)
    key = fingerprint(network.source, [*network.identity, precision, network.mean, network.std], train)
    return file_name(f"{network.label}-{loss_label(settings)}-seed{seed}", key)


def _plan_member(workdir: epath.Path, settings: Settings, network: NetworkSpec, seed: int) -> Member:
    model = settings.model
    code = current_code(settings)
    precision = resolved_precision(settings.model)
    name = _name_without_code(settings, network, seed, precision)
    names_without_digest = (name, _name_without_code(settings, network, seed, model.precision))  # It may be "auto".
    trained_by = "" if model.weights else code.train
    folder = workdir / "backbones" / f"{name}-{trained_by or 'as-given'}"
    new = Member(folder, seed, backbone=network.label, fit_seed=seed, trained_by=trained_by, extracted_by=code.extract)

    stored = {}  # The members that differ from `new` at most in the code that trained them, by its digest.
    for found in remote.children(folder.parent):
        if found.name in names_without_digest:
            adopted = _adopt(new, found, code, precision)
            stored[adopted.trained_by] = adopted
        elif found.name.startswith(f"{name}-") and trained_by:
            digest = found.name.removeprefix(f"{name}-")
            stored[digest] = dataclasses.replace(new, folder=found, trained_by=digest)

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
