"""The tracker: calibration that keeps learning from few and late labels."""
