"""The leaves of a model."""
