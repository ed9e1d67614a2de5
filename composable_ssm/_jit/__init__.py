"""The numba pipeline and disk cache behind the decorators in `composable_ssm._compile`."""
