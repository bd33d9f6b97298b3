"""Softmax, projection, landmarks, convex solvers and effective size: arrays in, arrays out."""
