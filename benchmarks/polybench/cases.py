"""The size and the data of each kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.polybench import algebra, solvers, stencils
from benchmarks.polybench.arrays import Array

ALPHA, BETA = 1.5, 1.2


class Case(NamedTuple):
    """A case is a kernel, with the size at which it is measured and what makes its arguments for any size."""

    function: Callable[..., None]
    size: int
    arguments: Callable[[int], list[Any]]


def _random(*shapes: int | tuple[int, ...]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [rng.random(shape) for shape in shapes]


def _squares(n: int, count: int) -> list[Array]:
    return _random(*[(n, n)] * count)


def _definite(n: int) -> Array:
    """Gives a symmetric matrix that is positive definite, and needs no pivoting."""
    (matrix,) = _squares(n, 1)
    return np.asarray(matrix + matrix.T + 2 * n * np.eye(n))


def _steps(n: int, steps: int) -> int:
    return min(steps, n // 4)


# At these sizes the arrays have 32 to 400 MB, but for Durbin's, whose time grows with their square.
CASES = {
    "gemm": Case(algebra.gemm, 2000, lambda n: [ALPHA, BETA, *_squares(n, 3)]),
    "gemver": Case(algebra.gemver, 5000, lambda n: [ALPHA, BETA, *_random((n, n), *[n] * 8)]),
    "gesummv": Case(algebra.gesummv, 4000, lambda n: [ALPHA, BETA, *_random((n, n), (n, n), n, n)]),
    "symm": Case(algebra.symm, 1400, lambda n: [ALPHA, BETA, *_squares(n, 3)]),
    "syrk": Case(algebra.syrk, 2200, lambda n: [ALPHA, BETA, *_squares(n, 2)]),
    "syr2k": Case(algebra.syr2k, 1500, lambda n: [ALPHA, BETA, *_squares(n, 3)]),
    "trmm": Case(algebra.trmm, 1700, lambda n: [ALPHA, *_squares(n, 2)]),
    "2mm": Case(algebra.two_mm, 1200, lambda n: [ALPHA, BETA, *_squares(n, 4)]),
    "3mm": Case(algebra.three_mm, 1100, lambda n: _squares(n, 5)),
    "atax": Case(algebra.atax, 6000, lambda n: _random((n, n), n, n)),
    "bicg": Case(algebra.bicg, 6000, lambda n: _random((n, n), n, n, n, n)),
    "doitgen": Case(algebra.doitgen, 200, lambda n: _random((n, n, n), (n, n))),
    "mvt": Case(algebra.mvt, 5000, lambda n: _random(n, n, n, n, (n, n))),
    "covariance": Case(algebra.covariance, 1700, lambda n: _squares(n, 2)),
    "correlation": Case(algebra.correlation, 1700, lambda n: _squares(n, 2)),
    "cholesky": Case(solvers.cholesky, 3000, lambda n: [_definite(n)]),
    "durbin": Case(solvers.durbin, 30_000, lambda n: [_random(n)[0] / (4 * n), np.zeros(n)]),
    "gramschmidt": Case(solvers.gramschmidt, 1200, lambda n: [_definite(n), *_squares(n, 2)]),
    "lu": Case(solvers.lu, 2400, lambda n: [_definite(n)]),
    "ludcmp": Case(solvers.ludcmp, 2200, lambda n: [_definite(n), *_random(n, n, n)]),
    "trisolv": Case(solvers.trisolv, 7000, lambda n: [_definite(n), *_random(n, n)]),
    "floyd_warshall": Case(solvers.floyd_warshall, 2100, lambda n: _squares(n, 1)),
    "nussinov": Case(
        solvers.nussinov, 2200, lambda n: [(4 * _random(n)[0]).astype(np.int64), np.zeros((n, n))]
    ),
    "adi": Case(stencils.adi, 2000, lambda n: [_steps(n, 10), *_squares(n, 1)]),
    "fdtd_2d": Case(stencils.fdtd_2d, 2600, lambda n: [*_squares(n, 3), *_random(_steps(n, 50))]),
    "heat_3d": Case(
        stencils.heat_3d, 200, lambda n: [_steps(n, 25), *_random((n, n, n), (n, n, n))]
    ),
    "jacobi_1d": Case(stencils.jacobi_1d, 8_000_000, lambda n: [_steps(n, 100), *_random(n, n)]),
    "jacobi_2d": Case(stencils.jacobi_2d, 4000, lambda n: [_steps(n, 50), *_squares(n, 2)]),
    "seidel_2d": Case(stencils.seidel_2d, 3000, lambda n: [_steps(n, 20), *_squares(n, 1)]),
    "deriche": Case(stencils.deriche, 3000, lambda n: [0.25, *_squares(n, 2)]),
}


def copied(arguments: list[Any]) -> list[Any]:
    return [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
