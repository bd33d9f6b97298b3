"""Label shift, covariate shift, adaptation and novelty, from arrays and a stored reference."""
