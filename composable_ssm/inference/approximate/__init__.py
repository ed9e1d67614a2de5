"""Gaussian approximations: Laplace, expectation propagation, quadrature."""
