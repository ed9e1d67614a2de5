"""Optimal inputs for a fitted system."""
