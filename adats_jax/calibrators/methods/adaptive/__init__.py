"""`adats` and `adats-fused`."""
