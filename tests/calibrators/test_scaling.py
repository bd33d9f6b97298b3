import pytest

from adats_jax import InputError
from adats_jax.calibrators.scaling import Scaler


@pytest.fixture(autouse=True)
def own_kinds(monkeypatch):
    monkeypatch.setattr(Scaler, "kinds", dict(Scaler.kinds))


def define(name, kind):
    return type(name, (Scaler,), {}, kind=kind)


def test_a_scaler_may_be_defined_again_but_no_other_may_take_its_kind():
    define("Mine", "mine")
    again = define("Mine", "mine")
    with pytest.raises(InputError, match=r"'mine' belongs to .*Mine"):
        define("Other", "mine")
    assert Scaler.kinds["mine"] is again


def test_a_built_in_scaler_cannot_be_replaced():
    with pytest.raises(InputError, match="belongs to adats_jax"):
        define("OneTemperature", "one-temperature")
