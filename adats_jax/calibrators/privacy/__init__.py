"""What a calibrator may store of its calibration rows."""
