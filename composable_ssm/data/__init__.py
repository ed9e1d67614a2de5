"""Validation of users' tables and times, and their conversion to arrays."""
