"""What a tracker reports of each period."""
