"""The state of fitted series and panels, as arrays. `results` labels it as tables."""
