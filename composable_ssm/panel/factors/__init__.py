"""Latent factors that several series share."""
