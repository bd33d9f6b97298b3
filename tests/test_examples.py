import http.client
import json
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.classifiers import ROOT, fitted, outputs


@pytest.mark.slow
def test_the_flax_example_improves_nll_inside_jit():
    before, after = runpy.run_path(str(ROOT / "examples" / "flax_in_jit.py"))["main"]()
    assert after["nll"] < before["nll"]
    assert after["accuracy"] >= before["accuracy"]


@pytest.mark.slow
def test_the_onnx_example_serves_without_this_package(tmp_path):
    rows = outputs(1)
    fitted("auto").export_onnx(tmp_path / "model.onnx")
    np.savez(tmp_path / "rows.npz", **rows._asdict())
    command = [sys.executable, ROOT / "examples/serve_onnx.py", "model.onnx", "rows.npz", "served.npy"]
    subprocess.run(command, cwd=tmp_path, check=True)
    expected = fitted("auto").predict_proba(rows.logits, rows.features)
    np.testing.assert_allclose(np.load(tmp_path / "served.npy"), expected, atol=1e-5)


def post(port, request):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", "/", json.dumps(request))
    response = connection.getresponse()
    return response.status, json.loads(response.read())


@pytest.mark.processes
def test_the_guides_gunicorn_serves_from_forked_workers(tmp_path):
    (line,) = re.findall(r"^ADATS_CALIBRATOR=model.adats (.*)", (ROOT / "docs/guides/production.md").read_text(), re.M)
    assert "--preload" in line
    fitted("auto").save(tmp_path / "model.adats")
    rows = outputs(1, rows=40)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", *shlex.split(line.replace("127.0.0.1:8000", f"fd://{listener.fileno()}"))]
        # Gunicorn keeps a socket of its own in the home folder.
        folders = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), str(tmp_path))
        environment = os.environ | folders | {"ADATS_CALIBRATOR": str(tmp_path / "model.adats")}
        server = subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
        try:
            for count in (1, 7, 40):
                given = {"logits": rows.logits[:count], "features": rows.features[:count]}
                status, reply = post(port, {name: values.tolist() for name, values in given.items()})
                assert status == 200
                np.testing.assert_allclose(reply["probabilities"], fitted("auto").predict_proba(**given), atol=1e-6)
                assert reply["prediction_set"] == fitted("auto").predict_set(**given).tolist()
            columns = {f"x{place}": column.tolist() for place, column in enumerate(rows.features.T)}
            assert post(port, {"logits": rows.logits.tolist(), "features": columns}) == (200, reply)
            status, reply = post(port, {"logits": rows.logits.tolist()})
            assert (status, "needs features" in reply["error"]) == (400, True)
        finally:
            server.terminate()
            server.wait(60)
