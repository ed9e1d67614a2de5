"""Distributions of states and observations, given parameter values."""
