"""The batched arrays of a state space system, assembled from a model."""
