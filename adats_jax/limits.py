"""Defaults and limits that several folders share. Nothing is imported, so that `--help` can show them."""

DEFAULT_BINS = 15
MAX_BINS = 10_000
MAX_SEED = 2**32 - 1
IGNORE_LABEL = -100
MASKED_GAP = 1e8  # Frameworks mask a class with -1e9 or the smallest float as often as with -inf.
