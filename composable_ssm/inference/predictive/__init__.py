"""Means, quantiles and paths from the distribution of the signal."""
