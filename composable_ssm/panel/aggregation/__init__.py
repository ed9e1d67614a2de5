"""Joint predictions and totals over series."""
