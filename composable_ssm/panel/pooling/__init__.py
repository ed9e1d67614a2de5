"""Population distributions of parameters and effects."""
