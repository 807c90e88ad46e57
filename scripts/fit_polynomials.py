"""Prints the polynomial coefficients of csrc/cpu/codegen/math.cpp, lowest power first."""

import math
from collections.abc import Callable

import numpy as np


def fit(name: str, f: Callable[[float], float], low: float, high: float, degree: int) -> None:
    """Reweighted least squares on Chebyshev points, which tends to the minimax relative error."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)
    y = np.array([f(point) for point in x])
    basis = np.vander(x, degree + 1, increasing=True) / y[:, None]
    weights = np.ones_like(x)
    for _ in range(200):
        root = np.sqrt(weights)
        coefficients = np.linalg.lstsq(basis * root[:, None], root, rcond=None)[0]
        error = np.abs(basis @ coefficients - 1)
        weights *= error / (weights @ error)
    print(f"{name} (error {error.max():.1e}): {', '.join(f'{c:.9g}' for c in coefficients)}")


def of_square(f: Callable[[float], float]) -> Callable[[float], float]:
    return lambda square: f(math.sqrt(square))


if __name__ == "__main__":
    fit("exp", lambda r: (math.expm1(r) - r) / r**2, -0.35, 0.35, 5)
    fit("log", of_square(lambda s: (2 * math.atanh(s) - 2 * s) / s**3), 1e-5, 0.0295, 2)
    fit("tanh", of_square(lambda x: (math.tanh(x) - x) / x**3), 1e-5, 0.625**2, 4)
    fit("erf, small", of_square(lambda x: math.erf(x) / x - 1), 1e-8, 0.9**2, 5)
    fit("erf, large", lambda x: math.log(math.erfc(x)) / x, 0.9, 4.0, 7)
    fit("sin", of_square(lambda x: (math.sin(x) - x) / x**3), 1e-4, 0.79**2, 3)
    fit("cos", of_square(lambda x: (math.cos(x) - 1) / x**2), 1e-4, 0.79**2, 3)
