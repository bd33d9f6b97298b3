"""The table of methods, and their options."""

import pytest

import adats_jax
from adats_jax.calibrators.methods import METHODS as METHOD_TABLE
from adats_jax.calibrators.methods import Method, Option
from adats_jax.cli.arguments import method_options
from tests.classifiers import fitted, outputs

CLEAN, TEST = outputs(), outputs(1, rows=3000)


def test_a_method_in_the_table_gets_its_options(monkeypatch, tmp_path):
    (tmp_path / "margin.py").write_text("""
import jax.numpy as jnp
from adats_jax.calibrators.scaling import Scaler, Scaling, weights_record

@weights_record
class ByMargin(Scaler, kind="by-margin"):
    temperature: jnp.ndarray

    def __call__(self, logits, features, key=None):
        return Scaling(self.temperature * (1 + 0.1 * jnp.exp(jnp.where(logits < 0, logits, -50).max(axis=1))))

def fit(tasks, warmth=1):
    return [task.fitted(ByMargin(jnp.float32(warmth * task.summary.temperature))) for task in tasks]
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(
        METHOD_TABLE, "margin", Method("warmer near a tie", "margin", "fit", {"warmth": Option(1.0, 10, "a factor")})
    )
    adats_jax.fit(*CLEAN, method="margin", warmth=2).save(tmp_path / "margin.adats")
    temperatures = adats_jax.load(tmp_path / "margin.adats").temperature(TEST.logits)
    assert temperatures.min() == pytest.approx(2 * fitted("temperature").summary.temperature, rel=1e-3)


def test_a_method_in_the_table_cannot_hide_that_it_changes_the_class(monkeypatch, tmp_path):
    (tmp_path / "biased.py").write_text("""
import jax.numpy as jnp
from adats_jax.calibrators.scaling import Scaler, Scaling, weights_record

@weights_record
class Biased(Scaler, kind="biased"):
    def __call__(self, logits, features, key=None):
        return Scaling(jnp.ones(len(logits)), jnp.zeros_like(logits).at[:, 0].set(1))

def fit(tasks):
    return [task.fitted(Biased()) for task in tasks]
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(METHOD_TABLE, "biased", Method("a bias", "biased", "fit", may_change_class=True))
    with pytest.raises(adats_jax.InputError, match="keeps_class must be False"):
        adats_jax.fit(*CLEAN, method="biased")


def test_options_that_share_a_flag_have_one_type():
    for name, by_method in method_options().items():
        assert len({type(option.default) for option in by_method.values()}) == 1, name
