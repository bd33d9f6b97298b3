"""Reading and writing files of classifier outputs."""
