"""Data-parallel training and feature extraction, on one device or many hosts."""
