"""Compiled loops. The compilation cache is keyed on this one directory."""
