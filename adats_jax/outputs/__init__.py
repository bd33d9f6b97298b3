"""The record of what a classifier put out, and its checks."""
