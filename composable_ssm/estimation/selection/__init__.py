"""Candidate models for `suggest`, from features of a series or panel."""
