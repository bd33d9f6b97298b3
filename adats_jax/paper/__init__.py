"""Adaptive Temperature Scaling as published (Joy et al.), to be read beside the paper.

`model.py` has the VAE, the temperature head and the loss, and `algorithm.py` trains them.
`calibrators/methods/adats_paper.py` makes that the method `adats-paper`.
"""
