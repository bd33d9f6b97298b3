"""The train stage, and the weights that it ends with."""

import dataclasses
import hashlib
import json
import logging

import jax

from adats_jax.errors import InputError, RunError
from adats_jax.experiment import remote
from adats_jax.experiment.backbones.flax_modules import Variables
from adats_jax.experiment.plan import TRAINED_MARKER, Member, Plan
from adats_jax.experiment.run_inputs import RunInputs
from adats_jax.experiment.stages import announce_stage
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.checkpoints import whole_steps
from adats_jax.experiment.training.loop import train_backbone, trained_variables
from adats_jax.experiment.training.step import total_steps

_logger = logging.getLogger(__name__)


def _weights_digest(variables: Variables) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(variables):
        digest.update(leaf.tobytes())
    return digest.hexdigest()


def train(plan: Plan, inputs: RunInputs) -> None:
    settings = plan.settings
    if settings.model.weights:
        _logger.info("train: skipped, for the weights in %s", settings.model.weights)
        return
    last_step = total_steps(plan.train_rows, settings.train)

    def is_finished(member: Member) -> bool:
        """Whether it is trained, and its newest checkpoint, if it has any, is of the last step.

        All checkpoints may be deleted to save space. If only the last is gone, training goes on to it again.
        """
        return member.is_trained() and max(whole_steps(member.folder), default=last_step) == last_step

    untrained = cluster.pending(plan.members, is_finished)
    announce_stage("train", len(untrained), len(plan.members))
    for member in untrained:
        if cluster.is_leader():
            (member.folder / TRAINED_MARKER).unlink(missing_ok=True)
            # Training again may end in other weights, for instance on other devices.
            for derived in ("scores", "calibrators", "features"):
                remote.remove_folder(member.folder / derived)
            remote.write_json(member.folder / "config.json", dataclasses.asdict(settings))
        backbone = inputs.networks.to_train
        images = inputs.splits.images("train")
        initial = inputs.networks.initial_weights()
        train_backbone(backbone, images, settings.train, settings.run, member.seed, member.folder, initial)
        digest = _weights_digest(trained_variables(backbone, member.folder))
        if cluster.is_leader():
            remote.write_json(member.folder / TRAINED_MARKER, {"version": 1, "weights": digest})
    cluster.barrier("trained")


def final_weights(member: Member, inputs: RunInputs) -> Variables:
    """The weights that a member's training ended with, read from its newest checkpoint."""
    if not cluster.ask_leader(member.is_trained):
        raise InputError(f"{member.folder} is not trained; run the train stage first")
    weights = trained_variables(inputs.networks.to_train, member.folder)
    marker = member.folder / TRAINED_MARKER
    if not cluster.ask_leader(lambda: json.loads(marker.read_text())["weights"] == _weights_digest(weights)):
        raise RunError(
            f"the newest checkpoint in {member.folder} does not hold the weights that training ended with; "
            "delete it if it is the last step's, and run the train stage to finish training"
        )
    return weights
