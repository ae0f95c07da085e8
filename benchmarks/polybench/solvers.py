"""The solvers, and the kernels of dynamic programming."""

import math

import numpy as np
from numba import prange

from benchmarks.polybench.arrays import Array


def cholesky(A: Array) -> None:
    for i in range(A.shape[0]):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[j, k]
            A[i, j] /= A[j, j]
        for k in range(i):
            A[i, i] -= A[i, k] * A[i, k]
        A[i, i] = math.sqrt(A[i, i])


def durbin(r: Array, y: Array) -> None:
    z = np.empty(r.shape[0])
    y[0] = -r[0]
    beta = 1.0
    alpha = -r[0]
    for k in range(1, r.shape[0]):
        beta = (1 - alpha * alpha) * beta
        total = 0.0
        for i in prange(k):
            total += r[k - i - 1] * y[i]
        alpha = -(r[k] + total) / beta
        for i in prange(k):
            z[i] = y[i] + alpha * y[k - i - 1]
        for i in prange(k):
            y[i] = z[i]
        y[k] = alpha


def gramschmidt(A: Array, R: Array, Q: Array) -> None:
    m, n = A.shape
    for k in range(n):
        norm = 0.0
        for i in range(m):
            norm += A[i, k] * A[i, k]
        R[k, k] = math.sqrt(norm)
        for i in range(m):
            Q[i, k] = A[i, k] / R[k, k]
        for j in prange(k + 1, n):
            R[k, j] = 0.0
            for i in range(m):
                R[k, j] += Q[i, k] * A[i, j]
            for i in range(m):
                A[i, j] = A[i, j] - Q[i, k] * R[k, j]


def lu(A: Array) -> None:
    n = A.shape[0]
    for i in range(n):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[k, j]
            A[i, j] /= A[j, j]
        for j in prange(i, n):
            for k in range(i):
                A[i, j] -= A[i, k] * A[k, j]


def ludcmp(A: Array, b: Array, x: Array, y: Array) -> None:
    n = A.shape[0]
    for i in range(n):
        for j in range(i):
            w = A[i, j]
            for k in range(j):
                w -= A[i, k] * A[k, j]
            A[i, j] = w / A[j, j]
        for j in prange(i, n):
            u = A[i, j]
            for k in range(i):
                u -= A[i, k] * A[k, j]
            A[i, j] = u
    for i in range(n):
        w = b[i]
        for j in range(i):
            w -= A[i, j] * y[j]
        y[i] = w
    for i in range(n - 1, -1, -1):
        w = y[i]
        for j in range(i + 1, n):
            w -= A[i, j] * x[j]
        x[i] = w / A[i, i]


def trisolv(L: Array, x: Array, b: Array) -> None:
    for i in range(L.shape[0]):
        rest = b[i]
        for j in range(i):
            rest -= L[i, j] * x[j]
        x[i] = rest / L[i, i]


def floyd_warshall(path: Array) -> None:
    # Row and column k do not change in step k, since no distance is negative. So the rows are independent.
    n = path.shape[0]
    for k in range(n):
        for i in prange(n):
            for j in range(n):
                path[i, j] = min(path[i, j], path[i, k] + path[k, j])


def nussinov(bases: Array, table: Array) -> None:
    n = bases.shape[0]
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            table[i, j] = max(table[i, j], table[i, j - 1])
            table[i, j] = max(table[i, j], table[i + 1, j])
            if i < j - 1:
                paired = 1.0 if bases[i] + bases[j] == 3 else 0.0
                table[i, j] = max(table[i, j], table[i + 1, j - 1] + paired)
            else:
                table[i, j] = max(table[i, j], table[i + 1, j - 1])
            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])
