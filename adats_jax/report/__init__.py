"""Tables, figures and the HTML page, for experiments and comparisons alike."""
