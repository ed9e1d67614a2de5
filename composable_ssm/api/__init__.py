"""The public functions. They validate their arguments and delegate."""
