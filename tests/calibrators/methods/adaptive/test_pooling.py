import numpy as np
import onnxruntime
import pytest

from tests.classifiers import fit, nll, outputs

CLEAN, TEST = outputs(), outputs(1, rows=3000)


@pytest.mark.slow
def test_rare_classes_are_pooled_when_there_are_very_many(monkeypatch, tmp_path):
    monkeypatch.setattr("adats_jax.calibrators.methods.adaptive.pooling.MAX_COLUMNS", 8)
    wide, new = (
        rows._replace(logits=np.pad(rows.logits, ((0, 0), (20, 0)), constant_values=-40), labels=rows.labels + 20)
        for rows in (CLEAN, TEST)
    )
    calibrator = fit(*wide, "auto")
    assert nll(calibrator, new) == pytest.approx(nll(fit(*CLEAN, "auto"), TEST), rel=0.03)
    calibrator.export_onnx(tmp_path / "model.onnx")
    served, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"logits": new.logits, "features": new.features}
    )
    np.testing.assert_allclose(served, calibrator.predict_proba(new.logits, new.features), atol=2e-5)
