"""Imputation from correlated series, and sensor fault detection."""
