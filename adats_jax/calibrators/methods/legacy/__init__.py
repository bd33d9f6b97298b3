"""Prediction for models that earlier releases stored. Nothing fits these any more."""
