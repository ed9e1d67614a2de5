"""Inference for nonlinear systems by linearization."""
