"""Default priors and initial values, derived from the data."""
