"""Experiments: the config, the stages and what each may reuse. `default_config` is public."""

from adats_jax.extras import require_experiments

require_experiments()

from adats_jax.experiment.config import default_config  # noqa: E402

__all__ = ["default_config"]
