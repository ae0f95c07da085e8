"""Ops that normalise each row: softmax, the norms, and attention."""

from typing import Any

from tensor_ir.errors import WorkloadError, shown
from tensor_ir.fields import flag, whole_number


def softmax(m: object, n: object) -> dict[str, Any]:
    program = [
        "top[i] = max[j](X[i,j])",
        "E[i,j] = exp(X[i,j] - top[i])",
        "total[i] = sum[j](E[i,j])",
        "Y[i,j] = E[i,j] / total[i]",
    ]
    return {"program": program, "inputs": {"X": [whole_number("m", m), whole_number("n", n)]}}


def layer_norm(m: object, n: object, eps: object = 1e-5) -> dict[str, Any]:
    program = [
        "mu[i] = mean[j](X[i,j])",
        "var[i] = mean[j]((X[i,j] - mu[i]) ** 2)",
        f"Y[i,j] = (X[i,j] - mu[i]) * rsqrt(var[i] + {_epsilon(eps)}) * gamma[j] + beta[j]",
    ]
    return _norm(program, m, n, ["gamma", "beta"])


def rms_norm(m: object, n: object, eps: object = 1e-6) -> dict[str, Any]:
    program = [
        "power[i] = mean[j](X[i,j] ** 2)",
        f"Y[i,j] = X[i,j] * rsqrt(power[i] + {_epsilon(eps)}) * gamma[j]",
    ]
    return _norm(program, m, n, ["gamma"])


def attention(
    heads: object, m: object, d: object,
    n: object = None, kv_heads: object = None, causal: object = False,
) -> dict[str, Any]:  # fmt: skip
    """`m` queries against `n` keys. With `causal`, the queries are the last `m` of those tokens."""
    count, queries, width = whole_number("heads", heads), whole_number("m", m), whole_number("d", d)
    keys = queries if n is None else whole_number("n", n)
    shared = count if kv_heads is None else whole_number("kv_heads", kv_heads)
    if count % shared:
        raise WorkloadError(f"kv_heads={shared} must divide heads={count}")
    head = "h" if shared == count else f"h // {count // shared}"
    score = f"sum[d](Q[h,i,d] * K[{head},j,d]) / sqrt({width})"
    if flag("causal", causal):
        if queries > keys:
            raise WorkloadError(f"causal attention needs n={keys} to be at least m={queries}")
        score = f"where(j <= i + {keys - queries}, {score}, -inf)"
    program = [
        f"S[h,i,j] = {score}",
        "top[h,i] = max[j](S[h,i,j])",
        "E[h,i,j] = exp(S[h,i,j] - top[h,i])",
        "total[h,i] = sum[j](E[h,i,j])",
        f"O[h,i,d] = sum[j](E[h,i,j] * V[{head},j,d]) / total[h,i]",
    ]
    cache = [shared, keys, width]
    return {"program": program, "inputs": {"Q": [count, queries, width], "K": cache, "V": cache}}


def _norm(program: list[str], m: object, n: object, weights: list[str]) -> dict[str, Any]:
    rows, columns = whole_number("m", m), whole_number("n", n)
    inputs = {"X": [rows, columns]} | {name: [columns] for name in weights}
    return {"program": program, "inputs": inputs, "constants": weights}


def _epsilon(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise WorkloadError(f"eps must be a small number that is not negative, not {shown(value)}")
    return float(value)
