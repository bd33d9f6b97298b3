import runpy

import pytest

from tests.classifiers import ROOT


@pytest.mark.slow
def test_the_flax_example_improves_nll_inside_jit():
    before, after = runpy.run_path(str(ROOT / "examples" / "flax_in_jit.py"))["main"]()
    assert after["nll"] < before["nll"] and after["accuracy"] >= before["accuracy"]
