"""Observation distributions and link functions."""
