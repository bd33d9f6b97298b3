"""Serve an exported calibrator with NumPy and onnxruntime alone.

python examples/serve_onnx.py calibrator.onnx outputs.npz probabilities.npy
"""

import sys

import numpy as np
import onnxruntime

if __name__ == "__main__":
    model, outputs, destination = sys.argv[1:]
    session, arrays = onnxruntime.InferenceSession(model), np.load(outputs)
    # A calibrator that fell back to one temperature needs no features, so they are not listed here.
    inputs = {node.name: arrays[node.name].astype(np.float32) for node in session.get_inputs()}
    probabilities, temperatures = session.run(None, inputs)
    np.save(destination, probabilities)
