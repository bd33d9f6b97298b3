"""Which class the scores and labels of a file are of, and what refutes that reading."""
