"""What a classifier put out: the record, the checks at the door, file readers and the feature cache."""
