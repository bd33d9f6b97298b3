"""Flax classifiers that return their logits and their features."""
