"""Exact filtering and smoothing of linear Gaussian systems."""
