"""A fitted `adats-paper`: from a row's features to its temperature."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from adats_jax.calibrators.methods.paper.model import Predictor, Sizes
from adats_jax.calibrators.scaling import Features, Logits, Scaler, Scaling, weights_record
from adats_jax.runtime.records import AnyArray


def dotted(path: tuple) -> str:
    return ".".join(map(str, path))


@weights_record
class PaperScaler(Scaler, kind="paper"):
    """The encoder, priors and head, by their dotted paths. The decoder serves only in training."""

    weights: dict[str, Array]
    temperature_factor: Float[AnyArray, ""] | None = None  # From `rescale`. The published algorithm has none.

    @property
    def uses_features(self) -> bool:
        return True

    def _kernels(self, network: str) -> list[Array]:
        return [self.weights[name] for name in sorted(self.weights) if name.startswith(network) and "kernel" in name]

    def _predictor(self) -> Predictor:
        """Its sizes are read from the weights."""
        encoder, head = self._kernels("encoder.body."), self._kernels("head.")
        classes, latent = self.weights["priors.mean"].shape
        hidden = tuple(kernel.shape[1] for kernel in encoder)
        head_hidden = tuple(kernel.shape[1] for kernel in head[:-1])
        sizes = Sizes(len(encoder[0]), classes, latent, hidden, head_hidden)
        graph, state = nnx.split(nnx.eval_shape(lambda: Predictor(sizes, np.random.default_rng(0))))
        filled = {path: self.weights[dotted(path)] for path, _ in nnx.to_flat_state(state)}
        return nnx.merge(graph, nnx.from_flat_state(filled))

    def latents(self, features: Features) -> Array:
        return self._predictor().encoder(jnp.asarray(features)).mean

    def temperatures(self, features: Features, key: Array | None = None) -> Array:
        """From the posterior's mean; or, with a key for each row, from a draw of it."""
        predictor = self._predictor()
        with jax.default_matmul_precision("highest"):
            posterior = predictor.encoder(jnp.asarray(features))
            latent = posterior.mean
            if key is not None:
                latent = posterior.sample(jax.vmap(lambda row_key: jax.random.normal(row_key, latent.shape[1:]))(key))
            temperatures = jax.vmap(predictor.temperature)(latent)
        return temperatures if self.temperature_factor is None else temperatures * self.temperature_factor

    def __call__(self, logits: Logits, features: Features, key: Array | None = None) -> Scaling:
        return Scaling(self.temperatures(features, key))
