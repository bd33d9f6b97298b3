"""What a run makes, and where. Each path holds a fingerprint of its inputs and code, so finished work is found by name.

Whatever is derived from a backbone lives in that backbone's folder. A changed config gets new paths and
leaves the old ones alone.
"""

import dataclasses
import functools
import hashlib
import json
import re
from typing import Any

import numpy as np
from etils import epath
from scipy.special import log_softmax, logsumexp

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.formats.adats import from_bytes
from adats_jax.calibrators.methods import AS_PUBLISHED, AUGMENTED_SUFFIX, BASELINE_METHOD, find_method
from adats_jax.errors import InputError
from adats_jax.experiment import remote
from adats_jax.experiment.code import Code, current_code
from adats_jax.experiment.settings import Settings
from adats_jax.files.cache import MANIFEST, read_cache
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import MAX_SEED

TRAINED_MARKER = "trained.json"


def fingerprint(*inputs: Any) -> str:
    text = json.dumps(inputs, sort_keys=True, default=dataclasses.asdict)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def file_name(name: str, key: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_+-]+', '_', name)[-80:]}-{key}"


@dataclasses.dataclass(frozen=True)
class SetSpec:
    """One set of rows. `role` is calibration, augmented, test, extra or corrupted."""

    name: str
    role: str
    key: str
    corruption: str | None = None
    severity: int | None = None


@dataclasses.dataclass(frozen=True)
class MethodSpec:
    method: str
    augmented: bool
    options: dict[str, Any]
    key: str

    @property
    def label(self) -> str:
        if self.method == "adats-paper" and not self.options["rescale"]:
            return AS_PUBLISHED
        return self.method + AUGMENTED_SUFFIX if self.augmented else self.method

    @property
    def is_stored(self) -> bool:
        """Whether its calibrators are saved. A user's own function cannot be, so each run that needs it fits it."""
        return find_method(self.method).own_fit is None


@dataclasses.dataclass(frozen=True)
class Member:
    """One backbone and what is derived from it."""

    folder: epath.Path
    seed: int
    backbone: str  # Its label in tables.
    fit_seed: int  # The seed of its calibrators.
    trained_by: str  # The digest of the code that makes its weights.
    extracted_by: str  # The digest of the code that makes its features. It is empty in an adopted folder.

    def is_trained(self) -> bool:
        return remote.exists(self.folder / TRAINED_MARKER)

    def cache(self, spec: SetSpec) -> epath.Path:
        return self.folder / "features" / file_name(spec.name, f"{spec.key}-{self.extracted_by}".rstrip("-"))

    def has_outputs(self, spec: SetSpec) -> bool:
        return remote.exists(self.cache(spec) / MANIFEST)

    def outputs(self, spec: SetSpec) -> ClassifierOutputs:
        if not self.has_outputs(spec):
            raise InputError(f"the features of {spec.name} are not in {self.folder}; run the extract stage first")
        with remote.local_copy(self.cache(spec)) as folder:
            return read_cache(folder)

    def calibrator_path(self, spec: MethodSpec) -> epath.Path:
        key = fingerprint(spec.key, self.extracted_by, self.fit_seed)
        return self.folder / "calibrators" / f"{file_name(spec.label, key)}.adats"

    def calibrator(self, spec: MethodSpec) -> Calibrator:
        path = self.calibrator_path(spec)
        if not remote.exists(path):
            raise InputError(f"{spec.label} has not been fitted in {self.folder}; run the calibrate stage first")
        return Calibrator(from_bytes(path.read_bytes(), path))

    def scores_path(self, spec: SetSpec, key: str) -> epath.Path:
        key = fingerprint(spec.key, key, self.extracted_by, self.fit_seed)
        return self.folder / "scores" / f"{file_name(spec.name, key)}.safetensors"


@dataclasses.dataclass(frozen=True)
class Ensemble(Member):
    """The members as one classifier: their mean probabilities, and their features side by side."""

    members: tuple[Member, ...]

    def outputs(self, spec: SetSpec) -> ClassifierOutputs:
        each: list[Any] = [member.outputs(spec) for member in self.members]
        log_probabilities = [log_softmax(outputs.logits, axis=1) for outputs in each]
        logits = logsumexp(log_probabilities, axis=0) - np.log(len(each))
        features = np.concatenate([outputs.features for outputs in each], axis=1)
        return dataclasses.replace(each[0], logits=logits.astype(np.float32), features=features)


@dataclasses.dataclass(frozen=True)
class Plan:
    workdir: epath.Path
    settings: Settings
    sets: tuple[SetSpec, ...]
    members: tuple[Member, ...]
    train_rows: int
    calibration_rows: int
    unstored: dict[Any, Calibrator] = dataclasses.field(default_factory=dict, compare=False)  # Fitted by this run.

    def by_backbone(self) -> list["Plan"]:
        """A plan for each network of a folder of weights; otherwise only this one."""
        return [
            dataclasses.replace(self, members=tuple(member for member in self.members if member.backbone == label))
            for label in dict.fromkeys(member.backbone for member in self.members)
        ]

    @functools.cached_property
    def code(self) -> Code:
        return current_code(self.settings)

    def repeats(self) -> list[tuple[Member, ...]]:
        """The members, once for each of `calibrate.repeats`. No two of them fit with the same seed."""
        stride = max(self.settings.seeds) + 1
        return [
            tuple(
                dataclasses.replace(member, fit_seed=(member.seed + repeat * stride) % (MAX_SEED + 1))
                for member in self.members
            )
            for repeat in range(self.settings.calibrate.repeats)
        ]

    def fits(self) -> list[Member]:
        return [member for repeat in self.repeats() for member in repeat]

    def with_role(self, *roles: str) -> list[SetSpec]:
        return [spec for spec in self.sets if spec.role in roles]

    @property
    def evaluation_sets(self) -> list[SetSpec]:
        return self.with_role("test", "extra", "corrupted")

    def calibration_sets(self, augmented: bool) -> list[SetSpec]:
        return self.with_role("calibration", "augmented") if augmented else self.with_role("calibration")

    @property
    def methods(self) -> list[MethodSpec]:
        calibrate = self.settings.calibrate
        # Every verdict is against one temperature, so it is fitted whether or not it was asked for.
        wanted = [(name, False) for name in dict.fromkeys([BASELINE_METHOD, *calibrate.methods])]
        if calibrate.augmented:
            wanted += [(name, True) for name in calibrate.methods if find_method(name).takes_augmented]
        specs = []
        for name, augmented in wanted:
            options = self.settings.options_of(name)
            key = fingerprint(name, self.code.calibrate, options, self.calibration_sets(augmented))
            specs.append(MethodSpec(name, augmented, options, key))
        return specs

    @property
    def scores_key(self) -> str:
        evaluate = self.settings.evaluate
        return fingerprint(self.code.evaluate, [spec.key for spec in self.methods], evaluate.bins, evaluate.adapted)

    def ensemble(self) -> Ensemble | None:
        """The ensemble of the members, or None if there is only one or none is wanted.

        Its folder is named after its members' weights, so retraining one of them makes a new ensemble.
        """
        members = self.members
        is_pretrained = self.settings.model.weights
        if is_pretrained:  # Seeds share their weights.
            members = tuple(member for member in members if member.seed == members[0].seed)
        if len(members) < 2 or not self.settings.evaluate.ensemble:
            return None
        if is_pretrained:
            label = f"all {len(members)}"
            key = fingerprint([member.folder.name for member in members])
        else:
            for member in members:
                if not member.is_trained():
                    raise InputError(f"{member.folder} is not trained; run the train stage first")
            label = members[0].backbone
            key = fingerprint([(member.folder / TRAINED_MARKER).read_text() for member in members])
        return Ensemble(
            folder=self.workdir / "ensembles" / file_name(label, key),
            seed=0,
            backbone=label,
            fit_seed=0,
            trained_by="",
            extracted_by=fingerprint([member.extracted_by for member in members]),
            members=members,
        )


def loss_label(settings: Settings) -> str:
    if settings.model.weights:
        return "pretrained"
    label = settings.train.loss
    if settings.train.label_smoothing:
        label += f"+smoothing{settings.train.label_smoothing:g}"
    if settings.model.initial_weights:
        label += "+finetuned"
    return label
