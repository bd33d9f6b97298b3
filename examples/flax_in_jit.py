"""Calibrate a Flax classifier, then serve it and its calibrator as one jitted function.

python examples/flax_in_jit.py
"""

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import adats_jax as adats


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 48, rngs=rngs)
        self.output = nnx.Linear(48, 10, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = nnx.relu(self.hidden(pixels))
        return self.output(features), features


@nnx.jit
def train_step(model: Classifier, optimiser: nnx.Optimizer, pixels: jax.Array, labels: jax.Array) -> None:
    def loss(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(pixels)[0], labels).mean()

    optimiser.update(model, nnx.grad(loss)(model))


@jax.jit
def serve(model: Classifier, calibrator: adats.Calibrator, pixels: jax.Array) -> jax.Array | np.ndarray:
    logits, features = model(pixels)
    return calibrator.predict_proba(logits, features=features)


def main() -> tuple[dict[str, float], dict[str, float]]:
    pixels, labels = load_digits(return_X_y=True)
    pixels = pixels.astype(np.float32) / 16
    train, calibration, test = np.split(np.random.default_rng(0).permutation(len(labels)), [100, 1100])

    model = Classifier(nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)
    for _ in range(300):
        train_step(model, optimiser, pixels[train], labels[train])

    logits, features = model(pixels[calibration])
    calibrator = adats.fit(logits, labels[calibration], features=features)
    print(calibrator.summary)

    before = adats.evaluate(jax.nn.softmax(model(pixels[test])[0]), labels[test])
    after = adats.evaluate(serve(model, calibrator, pixels[test]), labels[test])
    print(f"Test NLL {before['nll']:.3f} -> {after['nll']:.3f}, ECE {before['ece']:.1%} -> {after['ece']:.1%}")
    return before, after


if __name__ == "__main__":
    main()
