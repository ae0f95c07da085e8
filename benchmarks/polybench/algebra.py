"""The kernels of linear algebra and data mining."""

import math

import numpy as np
from numba import prange

from benchmarks.polybench.arrays import Array


def gemm(alpha: float, beta: float, C: Array, A: Array, B: Array) -> None:
    for i in prange(C.shape[0]):
        for j in range(C.shape[1]):
            C[i, j] *= beta
        for k in range(A.shape[1]):
            for j in range(C.shape[1]):
                C[i, j] += alpha * A[i, k] * B[k, j]


def gemver(
    alpha: float, beta: float, A: Array, u1: Array, v1: Array, u2: Array, v2: Array,
    w: Array, x: Array, y: Array, z: Array,
) -> None:  # fmt: skip
    n = A.shape[0]
    for i in prange(n):
        for j in range(n):
            A[i, j] = A[i, j] + u1[i] * v1[j] + u2[i] * v2[j]
    for i in prange(n):
        for j in range(n):
            x[i] = x[i] + beta * A[j, i] * y[j]
    for i in prange(n):
        x[i] = x[i] + z[i]
    for i in prange(n):
        for j in range(n):
            w[i] = w[i] + alpha * A[i, j] * x[j]


def gesummv(alpha: float, beta: float, A: Array, B: Array, x: Array, y: Array) -> None:
    for i in prange(A.shape[0]):
        first = 0.0
        second = 0.0
        for j in range(A.shape[1]):
            first += A[i, j] * x[j]
            second += B[i, j] * x[j]
        y[i] = alpha * first + beta * second


def symm(alpha: float, beta: float, C: Array, A: Array, B: Array) -> None:
    for i in range(C.shape[0]):
        for j in prange(C.shape[1]):
            total = 0.0
            for k in range(i):
                C[k, j] += alpha * B[i, j] * A[i, k]
                total += B[k, j] * A[i, k]
            C[i, j] = beta * C[i, j] + alpha * B[i, j] * A[i, i] + alpha * total


def syrk(alpha: float, beta: float, C: Array, A: Array) -> None:
    for i in prange(C.shape[0]):
        for j in range(i + 1):
            C[i, j] *= beta
        for k in range(A.shape[1]):
            for j in range(i + 1):
                C[i, j] += alpha * A[i, k] * A[j, k]


def syr2k(alpha: float, beta: float, C: Array, A: Array, B: Array) -> None:
    for i in prange(C.shape[0]):
        for j in range(i + 1):
            C[i, j] *= beta
        for k in range(A.shape[1]):
            for j in range(i + 1):
                C[i, j] += A[j, k] * alpha * B[i, k] + B[j, k] * alpha * A[i, k]


def trmm(alpha: float, A: Array, B: Array) -> None:
    for i in range(B.shape[0]):
        for j in prange(B.shape[1]):
            for k in range(i + 1, B.shape[0]):
                B[i, j] += A[k, i] * B[k, j]
            B[i, j] = alpha * B[i, j]


def two_mm(alpha: float, beta: float, A: Array, B: Array, C: Array, D: Array) -> None:
    product = np.empty((A.shape[0], B.shape[1]))
    for i in prange(A.shape[0]):
        for j in range(B.shape[1]):
            product[i, j] = 0.0
            for k in range(A.shape[1]):
                product[i, j] += alpha * A[i, k] * B[k, j]
    for i in prange(D.shape[0]):
        for j in range(D.shape[1]):
            D[i, j] *= beta
            for k in range(C.shape[0]):
                D[i, j] += product[i, k] * C[k, j]


def three_mm(A: Array, B: Array, C: Array, D: Array, G: Array) -> None:
    E = np.empty((A.shape[0], B.shape[1]))
    F = np.empty((C.shape[0], D.shape[1]))
    for i in prange(A.shape[0]):
        for j in range(B.shape[1]):
            E[i, j] = 0.0
            for k in range(A.shape[1]):
                E[i, j] += A[i, k] * B[k, j]
    for i in prange(C.shape[0]):
        for j in range(D.shape[1]):
            F[i, j] = 0.0
            for k in range(C.shape[1]):
                F[i, j] += C[i, k] * D[k, j]
    for i in prange(G.shape[0]):
        for j in range(G.shape[1]):
            G[i, j] = 0.0
            for k in range(C.shape[0]):
                G[i, j] += E[i, k] * F[k, j]


def atax(A: Array, x: Array, y: Array) -> None:
    for j in range(A.shape[1]):
        y[j] = 0.0
    for i in range(A.shape[0]):
        total = 0.0
        for j in range(A.shape[1]):
            total += A[i, j] * x[j]
        for j in range(A.shape[1]):
            y[j] += A[i, j] * total


def bicg(A: Array, s: Array, q: Array, p: Array, r: Array) -> None:
    for j in range(A.shape[1]):
        s[j] = 0.0
    for i in range(A.shape[0]):
        total = 0.0
        for j in range(A.shape[1]):
            s[j] += r[i] * A[i, j]
            total += A[i, j] * p[j]
        q[i] = total


def doitgen(A: Array, C4: Array) -> None:
    for r in prange(A.shape[0]):
        total = np.empty(A.shape[2])
        for q in range(A.shape[1]):
            for p in range(A.shape[2]):
                total[p] = 0.0
                for s in range(A.shape[2]):
                    total[p] += A[r, q, s] * C4[s, p]
            for p in range(A.shape[2]):
                A[r, q, p] = total[p]


def mvt(x1: Array, x2: Array, y1: Array, y2: Array, A: Array) -> None:
    n = A.shape[0]
    for i in prange(n):
        for j in range(n):
            x1[i] += A[i, j] * y1[j]
    for i in prange(n):
        for j in range(n):
            x2[i] += A[j, i] * y2[j]


def covariance(data: Array, cov: Array) -> None:
    n, m = data.shape
    mean = np.zeros(m)
    for j in prange(m):
        for i in range(n):
            mean[j] += data[i, j]
        mean[j] /= n
    for i in prange(n):
        for j in range(m):
            data[i, j] -= mean[j]
    for i in prange(m):
        for j in range(i, m):
            cov[i, j] = 0.0
            for k in range(n):
                cov[i, j] += data[k, i] * data[k, j]
            cov[i, j] /= n - 1.0
            cov[j, i] = cov[i, j]


def correlation(data: Array, corr: Array) -> None:
    n, m = data.shape
    mean = np.zeros(m)
    deviation = np.zeros(m)
    for j in prange(m):
        for i in range(n):
            mean[j] += data[i, j]
        mean[j] /= n
    for j in prange(m):
        for i in range(n):
            deviation[j] += (data[i, j] - mean[j]) * (data[i, j] - mean[j])
        deviation[j] = math.sqrt(deviation[j] / n)
        if deviation[j] <= 0.1:
            deviation[j] = 1.0
    for i in prange(n):
        for j in range(m):
            data[i, j] -= mean[j]
            data[i, j] /= math.sqrt(n) * deviation[j]
    for i in prange(m - 1):
        corr[i, i] = 1.0
        for j in range(i + 1, m):
            corr[i, j] = 0.0
            for k in range(n):
                corr[i, j] += data[k, i] * data[k, j]
            corr[j, i] = corr[i, j]
    corr[m - 1, m - 1] = 1.0
