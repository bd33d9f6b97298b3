"""Each method's results on rows that it was not fitted on."""
