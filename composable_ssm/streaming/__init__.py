"""Online state: late rows, outlier gating and filter banks."""
