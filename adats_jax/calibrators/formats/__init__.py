"""A calibrator as an `.adats` file and as an ONNX model."""
