"""Parameter estimation: the log posterior, and its optimizers and samplers."""
