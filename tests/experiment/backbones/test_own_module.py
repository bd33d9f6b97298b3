import sys

import jax
import numpy as np
import pytest

from adats_jax import InputError
from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.datasets.images import ImageSet
from adats_jax.experiment.settings import ModelSettings
from adats_jax.experiment.training.extraction import extract

IMAGES = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
MODELS = """
from flax import linen, nnx

class Net(nnx.Module):
    def __init__(self, num_classes, rngs, width=7):
        self.hidden, self.norm = nnx.Linear(192, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, images):
        features = self.dropout(self.norm(self.hidden(images.reshape(len(images), -1))))
        return self.head(features), features

class LinenNet(linen.Module):
    num_classes: int
    width: int = 7

    @linen.compact
    def __call__(self, images, train):
        hidden = linen.BatchNorm(not train)(linen.Dense(self.width)(images.reshape(len(images), -1)))
        features = linen.Dropout(0.5, deterministic=not train)(hidden)
        return linen.Dense(self.num_classes)(features), features

class OtherFlag(linen.Module):
    num_classes: int
    width: int = 7

    @linen.compact
    def __call__(self, images, training=True):
        return LinenNet(self.num_classes, self.width)(images, training)

class AlwaysDrops(Net):
    def __call__(self, images):
        logits, features = super().__call__(images)
        return self.dropout(logits, deterministic=False), features

class AlwaysNormalises(Net):
    def __call__(self, images):
        return super().__call__(images - images.mean(axis=0))

class Softmax(Net):
    def __call__(self, images):
        logits, features = super().__call__(images)
        return nnx.softmax(logits), features

class Swapped(Net):
    def __call__(self, images):
        return super().__call__(images)[::-1]

class LogitsOnly(Net):
    def __call__(self, images):
        return super().__call__(images)[0]

class OtherSize(Net):
    def __call__(self, images):
        return super().__call__(images[:, :4])

class FixedClasses(Net):
    def __init__(self, rngs):
        super().__init__(10, rngs)

class NotFlax:
    pass
"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODELS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_models", raising=False)


def backbone(name, **sizes):
    return Backbone(ModelSettings(f"my_models:{name}", **sizes), (8, 8, 3), 5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Net", "LinenNet", "OtherFlag"])
def test_dropout_and_batch_statistics_act_only_in_training(name):
    network = backbone(name, width=9)
    variables = network.initialise(np.uint32(0))

    def called(training, seed):
        return network.apply(variables, IMAGES, training, jax.random.key(seed))

    features, logits, statistics = called(False, 0)
    assert (features.shape, logits.shape) == ((6, 9), (6, 5))
    assert (features != 0).all()
    np.testing.assert_array_equal(called(False, 1)[1], logits)
    jax.tree.map(np.testing.assert_array_equal, statistics, variables.batch_statistics)
    dropped, _, statistics = called(True, 0)
    assert (dropped == 0).any()
    assert ((dropped == 0) != (called(True, 1)[0] == 0)).any()
    assert statistics
    assert all((statistics[key] != old).all() for key, old in variables.batch_statistics.items())


@pytest.mark.slow
def test_a_module_that_trains_in_bfloat16_is_extracted_in_float32():
    variables = backbone("Net").initialise(np.uint32(0))
    expected, _, _ = backbone("Net").apply(variables, IMAGES, False)
    (batch,) = extract(backbone("Net", precision="bfloat16"), variables, ImageSet.whole(IMAGES, np.zeros(6)), 8)
    np.testing.assert_allclose(batch.features, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("Swapped", {}, r"seems to return \(features, logits\)"),
        ("LogitsOnly", {}, r"must return \(logits, features\).*has the shape \[3, 5\]"),
        ("OtherSize", {}, r"called on images of shape \(3, 8, 8, 3\) \(TypeError at .*my_models.py, line 10"),
        ("AlwaysDrops", {}, "depend on chance or on the rest of the batch"),
        ("AlwaysNormalises", {}, "depend on chance or on the rest of the batch"),
        ("Softmax", {}, "leave out the softmax"),
        ("FixedClasses", {}, "must take an argument `num_classes`"),
        ("Net", {"depth": 3}, "`depth`, which config.model.depth sets"),
        ("NotFlax", {}, "must be a subclass of flax.nnx.Module"),
        ("Missing", {}, "has no attribute 'Missing'"),
    ],
)
def test_a_broken_contract_is_named(name, sizes, message):
    with pytest.raises(InputError, match=message):
        backbone(name, **sizes).identity()


def test_a_change_of_code_trains_again_and_a_comment_does_not(tmp_path):
    before = backbone("Net").identity()
    (tmp_path / "my_models.py").write_text(f"# A note.\n{MODELS}")
    assert backbone("Net").identity() == before
    (tmp_path / "my_models.py").write_text(MODELS.replace("0.5", "0.1"))
    assert backbone("Net").identity() != before
