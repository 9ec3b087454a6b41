"""Measures of a result's error. A NaN anywhere gives NaN, which no tolerance admits."""

from typing import Any

WRONG = "WRONG RESULT"


def worst_row_error(got: Any, exact: Any) -> float:
    """Relative to that row's norm, since a small row would vanish from the norm of the whole."""
    return ((got - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)).max().item()


def overall_error(got: Any, exact: Any) -> float:
    return ((got.to(exact.dtype) - exact).norm() / exact.norm()).item()


def require_within(tolerance: float, error: float) -> float:
    if not error < tolerance:
        raise ArithmeticError(f"{WRONG}: a relative error of {error:.2g}")
    return error
