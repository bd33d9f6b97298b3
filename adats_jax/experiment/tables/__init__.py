"""The tables of an experiment: the paper's five, its published figures, and those of a sweep."""
