"""Prints the polynomial coefficients of csrc/cpu/codegen/math.cpp, lowest power first."""

import math
from collections.abc import Callable

import numpy as np

Function = Callable[[float], float]


def fit(
    name: str, f: Function, low: float, high: float, degree: int, weight: Function = lambda _: 1
) -> None:
    """Reweighted least squares on Chebyshev points, which tends to the minimax relative error."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)
    y = np.array([f(point) for point in x])
    wanted = np.array([weight(point) for point in x])
    basis = np.vander(x, degree + 1, increasing=True) * (wanted / y)[:, None]
    weights = np.ones_like(x)
    for _ in range(200):
        root = np.sqrt(weights)
        coefficients = np.linalg.lstsq(basis * root[:, None], root * wanted, rcond=None)[0]
        error = np.abs(basis @ coefficients - wanted)
        weights *= error / (weights @ error)
    print(f"{name} (error {error.max():.1e}): {', '.join(f'{c:.9g}' for c in coefficients)}")


def _reach_of_log_erfc(x: float) -> float:
    """The relative error of erf that a relative error of log erfc causes."""
    return -math.log(math.erfc(x)) * math.erfc(x) / math.erf(x)


def of_square(f: Function) -> Function:
    return lambda square: f(math.sqrt(square))


if __name__ == "__main__":
    fit("expm1", lambda r: (math.expm1(r) - r) / r**2, -0.35, 0.35, 5)
    fit("exp", lambda r: (math.expm1(r) - r) / r**2, -0.35, 0.35, 4, lambda r: r * r / 2)
    fit("log", of_square(lambda s: (2 * math.atanh(s) - 2 * s) / s**3), 1e-5, 0.0295, 2)
    fit("log2 erfc", lambda x: math.log2(math.erfc(x)) / x, 1e-6, 4.0, 7, _reach_of_log_erfc)
    fit("2^r - 1", lambda r: (2**r - 1) / r, -0.501, 0.5, 5)
    fit("sin", of_square(lambda x: (math.sin(x) - x) / x**3), 1e-4, 0.79**2, 3)
    fit("cos", of_square(lambda x: (math.cos(x) - 1) / x**2), 1e-4, 0.79**2, 3)
