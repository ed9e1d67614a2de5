"""The map from a parameter vector to a system's arrays, recorded once and replayed in a kernel."""
