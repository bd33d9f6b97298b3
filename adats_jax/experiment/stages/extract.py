"""The extract stage: the features and logits of every set."""

from adats_jax.experiment import remote
from adats_jax.experiment.plan import Plan
from adats_jax.experiment.run_inputs import RunInputs
from adats_jax.experiment.stages import announce_stage
from adats_jax.experiment.stages.train import final_weights
from adats_jax.experiment.training import cluster, extraction
from adats_jax.experiment.training.cluster import progress_bar
from adats_jax.files.cache import MANIFEST, write_cache


def extract(plan: Plan, inputs: RunInputs) -> None:
    """Cache the features and logits that are missing. One set is in memory at a time, and is published when whole."""
    wanted = [(member, source) for member in plan.members for source in inputs.images]
    missing = cluster.pending(wanted, lambda pair: pair[0].has_outputs(pair[1].spec))
    announce_stage("extract", len(missing), len(wanted))
    loaded = None
    for member, source in progress_bar(missing, unit="set"):
        if loaded != member:
            backbone = inputs.networks.backbones[member.backbone]
            is_pretrained = plan.settings.model.weights
            weights = inputs.networks.weights(member.backbone) if is_pretrained else final_weights(member, inputs)
            loaded = member
            variables = cluster.replicate(weights, cluster.mesh())
        images = source.load()
        batches = extraction.extract(backbone, variables, images, plan.settings.train.batch_size, source.transform)
        if cluster.is_leader():
            with remote.publishing(member.cache(source.spec), MANIFEST) as folder:
                write_cache(folder, batches, len(images), inputs.splits.class_names)
        else:
            for _ in batches:  # Every process must run each batch, though only the leader keeps the results.
                pass
        del images
    cluster.barrier("extracted")
