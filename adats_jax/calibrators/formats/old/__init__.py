"""All that knows of the calibrators of formats 1 to 4. It runs once, as a file is loaded.

Nothing fits the models here any more. They import nothing from `methods/`, so no edit of a live model can change what
a stored one predicts.
"""
