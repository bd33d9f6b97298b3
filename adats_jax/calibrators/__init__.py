"""The calibration methods, and fitting, saving and exporting them."""
