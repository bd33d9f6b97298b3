"""What a tracker learns from labels, and which labels it may learn from."""
