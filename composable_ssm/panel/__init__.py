"""What links the series of a panel, and the estimator that alternates over it."""
