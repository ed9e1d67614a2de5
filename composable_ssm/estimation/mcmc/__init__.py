"""Posterior sampling of parameters."""
