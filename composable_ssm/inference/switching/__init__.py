"""Gaussian-sum and particle inference under `Jumps` and `Volatility`."""
