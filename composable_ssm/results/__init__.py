"""The result classes of the public functions: pandas tables, summaries and plots."""
