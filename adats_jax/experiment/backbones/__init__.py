"""Flax classifiers that return their features and their logits."""
