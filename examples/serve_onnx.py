"""Serve an exported calibrator with NumPy and onnxruntime alone.

python examples/serve_onnx.py calibrator.onnx outputs.npz probabilities.npy
"""

import sys

import numpy as np
import onnxruntime

if __name__ == "__main__":
    model, outputs, destination = sys.argv[1:]
    session = onnxruntime.InferenceSession(model)
    arrays = np.load(outputs)
    # Features are listed here only if the calibrator reads them.
    inputs = {node.name: arrays[node.name].astype(np.float32) for node in session.get_inputs()}
    probabilities, temperatures = session.run(None, inputs)
    np.save(destination, probabilities)
