"""What a user passes, checked once into `ClassifierOutputs` and a `Schema`."""
