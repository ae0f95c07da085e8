"""Finds out which results rounding can explain, by running eager again with other roundings.

Under `OtherRounding`, each operator that a kernel may round differently has its result moved at
random within that operator's error bound. The errors then pass through the rest of the program as
real ones would, so a subtraction that cancels gets a wide range and an exact result gets none.
Additions, divisions, selections and copies are never moved.
"""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.pytorch.recording import Operation, arguments_of, operator_name

FUNCTION_ULPS = 6  # the 4 that the manual promises, and 2 for PyTorch's own
SUM_ULPS = 16  # of the sum of the terms' sizes: the root of the most terms that a sum here has
FUNCTIONS = {"exp", "log", "rsqrt", "tanh", "erf", "sigmoid", "sin", "cos", "hardsigmoid"}
GATES = {"gelu", "silu", "mish", "hardswish"}  # x times a factor from 0 to 1
SUMS = {"sum", "mean", "mm", "bmm", "mv", "addmm", "convolution", "avg_pool2d", "cumsum"}
# Which of 0 and -0 these give differs even between PyTorch's vector and scalar loops.
SELECTIONS = {"relu", "maximum", "minimum", "clamp", "hardtanh", "amax", "amin"}
SELECTIONS |= {"max_pool2d_with_indices", "max", "min", "clamp_max"}


class OtherRounding(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        call = Operation(target, args, kwargs or {}, None, [])
        name = operator_name(call).removesuffix("_")
        given = {key: _widened(value) for key, value in arguments_of(call).items()}
        results = target(*args, **call.kwargs)
        result = results[0] if isinstance(results, tuple | list) and results else results
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            bound = _bound(name, target, given, result)
            if name == "convolution" and result.itemsize == 2:
                # On some processors, PyTorch's own gives NaN where all of the infinities agree.
                exact = target(*given.values())
                result.copy_(exact.where(result.isnan() & exact.isinf(), result))
            if bound is not None or name in SELECTIONS:
                result.copy_(self._moved(result, bound))
            if not target.is_view and result.isnan().any():
                self._turn_nans(result)
        return results

    def _turn_nans(self, result):
        """Arithmetic does not say which sign a NaN gets, and a view as integers shows it."""
        is_turned = torch.rand(result.shape, generator=self._generator) < 0.5
        result.copy_((-result).where(result.isnan() & is_turned, result))

    def _moved(self, result, bound):
        """A bound of NaN says that the order of evaluation decides the value, as by overflowing."""

        def pick(*options):
            places = torch.randint(len(options), result.shape, generator=self._generator)
            return torch.tensor(options, dtype=torch.float64)[places]

        moved = result.where(result != 0, pick(0.0, -0.0).to(result.dtype))
        if bound is None:
            return moved
        is_inexact = (bound > 0) & bound.isfinite()
        shifted = (moved + bound * pick(-1, -0.5, 0, 0.5, 1)).to(result.dtype)
        # However small an error is, it may tip the last rounding, even that to infinity.
        towards = (shifted + pick(-math.inf, 0, math.inf)).to(result.dtype)
        towards = towards.where(~towards.isnan(), -shifted)
        moved = shifted.nextafter(towards).where(is_inexact, moved)
        anything = pick(math.nan, math.inf, -math.inf, 0, 1, -1).to(result.dtype)
        return anything.where(bound.isnan(), moved)


def _widened(value):
    return value.to(torch.float64, copy=True) if isinstance(value, torch.Tensor) else value


def _size(value):
    """Infinities and NaNs give the same in any order, so they add no error."""
    return value.abs().nan_to_num(0, 0) if isinstance(value, torch.Tensor) else value


def _bound(name, target, given, result):
    """How far each element may be from eager's, or None if it must be the same."""
    is_half = result.itemsize == 2
    limits = torch.finfo(torch.float32 if is_half else result.dtype)
    eps, flushed = limits.eps, 2 * limits.tiny  # `exp` gives zero below that
    x, size = next(iter(given.values()), None), result.double().abs().nan_to_num(0, limits.max)
    # PyTorch narrows the partial results of its 16-bit products.
    sum_eps = max(SUM_ULPS * eps, torch.finfo(result.dtype).eps)

    def unless_overflowing(bound, largest):
        return bound.where(largest < min(limits.max, torch.finfo(result.dtype).max) / 2, math.nan)

    # A product may be fused into a sum, and so not rounded.
    if name in ("mul", "leaky_relu", "_prelu_kernel"):
        other = list(given.values())[1]
        is_exact = (x * other == result) & (result.dtype != torch.float64)
        is_finite = x.isfinite() & torch.as_tensor(other, dtype=torch.float64).isfinite()
        return ((x != 0) & (other != 0) & is_finite & ~is_exact).double() * math.ulp(0)
    if name in FUNCTIONS:
        bound = FUNCTION_ULPS * eps * size + flushed * (name in ("exp", "sigmoid"))
        return bound * x.isfinite()
    if name == "sqrt":  # ours rounds correctly, but on some processors PyTorch's is one ULP off
        return eps * size * x.isfinite()
    if name == "pow":
        growth = 1 + _size(given["exponent"] * x.abs().log())  # it may be exp(c * log(x))
        return (FUNCTION_ULPS * eps * growth * size + flushed) * (x.isfinite() & (x != 0))
    if name == "elu":  # `exp(x) - 1` cancels
        return FUNCTION_ULPS * eps * (size + given["alpha"] * given["scale"] * (x < 0))
    if name == "glu":
        return (FUNCTION_ULPS * eps * size + flushed * (1 + _size(x).max())) * result.isfinite()
    if name in ("linalg_vector_norm", "var", "std"):
        top = _size(x).amax(given["dim"] or [], given["keepdim"])
        bound = sum_eps * (size + top) * (size.sqrt() if name == "var" else 1) + limits.tiny**0.5
        return unless_overflowing(bound, 4 * top**2 * x.numel())
    if name == "baddbmm":
        product = _size(given["batch1"]) @ _size(given["batch2"])
        total = product + abs(given["beta"]) * _size(x)
        return unless_overflowing(sum_eps * total + SUM_ULPS * limits.tiny * eps, total)
    if name in GATES:
        bound = FUNCTION_ULPS * eps * _size(x) + limits.tiny * eps * (x != 0)
        return unless_overflowing(bound, 6 * x.abs().nan_to_num(0))
    if name in SUMS:
        positional = [each.name for each in target._schema.arguments if not each.kwarg_only]
        sizes = (_size(given[key]) for key in positional)
        total = getattr(torch.ops.aten, name)(*sizes)
        terms = max(1, x.numel() // result.numel()) if name != "avg_pool2d" else 9
        largest = total * (terms if name in ("mean", "avg_pool2d") else 1)
        return unless_overflowing(sum_eps * total + SUM_ULPS * limits.tiny * eps, largest)
    if name in ("_softmax", "_safe_softmax", "_log_softmax"):
        bound = sum_eps * (size + (name == "_log_softmax")) + flushed
        return bound * x.isfinite()
    if name == "native_layer_norm":
        top, rows = _size(x).amax(-1, True), x.nan_to_num(0, 0, 0)
        # A constant row must give zeros, except in 16 bits, where PyTorch's own does not.
        is_constant = (rows.amax(-1, True) == rows.amin(-1, True)) & (not is_half)
        spread = (rows.var(-1, correction=0, keepdim=True) + given["eps"]).sqrt()
        weight, bias = (1 if given[key] is None else given[key].abs() for key in ("weight", "bias"))
        bound = sum_eps * (top / spread * weight * ~is_constant + size + bias)
        return unless_overflowing(bound, 4 * top**2 * x.shape[-1])
    if name == "native_group_norm":
        rows = x.reshape(x.shape[0], given["group"], -1)
        top = _size(rows).amax(-1, True).expand_as(rows).reshape(x.shape)
        variance = rows.nan_to_num(0, 0, 0).var(-1, correction=0, keepdim=True)
        spread = (variance + given["eps"]).sqrt().expand_as(rows).reshape(x.shape)
        weight, bias = (
            given[key].abs().view(-1, *[1] * (x.dim() - 2)) for key in ("weight", "bias")
        )
        bound = sum_eps * (top / spread * weight + size + bias)
        return unless_overflowing(bound, 4 * top**2 * rows.shape[-1])
    if "batch_norm" in name and given.get("training") and given["running_mean"] is None:
        ones = torch.ones(x.shape[1], dtype=x.dtype)
        as_groups = given | {"group": x.shape[1], "weight": ones, "bias": 0 * ones}
        return _bound("native_group_norm", target, as_groups, result)
    if "batch_norm" in name and not given.get("training"):
        mean, variance, weight, bias = (
            given[key].abs().view(-1, *[1] * (x.dim() - 2))
            for key in ("running_mean", "running_var", "weight", "bias")
        )
        total = (_size(x) + mean) * weight * (variance + given["eps"]).rsqrt() + bias
        return unless_overflowing(sum_eps * _size(total), _size(total))
    if "attention" in name:
        # PyTorch's own implementations disagree on where an infinity or a NaN goes.
        scores = (x.abs() @ given["key"].abs().mT).amax(-1, True)
        values = given["value"].abs().sum(-2, True)
        bound = sum_eps * (1 + 2 * scores) * values + limits.tiny
        return unless_overflowing(bound, (scores / eps).maximum(values))
    return None


class Range:
    """The values that each element of one tensor has had."""

    def __init__(self, first):
        self._low = self._high = first.double()
        self._has_nan = self._low.isnan()

    def add(self, sample):
        sample = sample.double()
        self._low, self._high = self._low.fmin(sample), self._high.fmax(sample)
        self._has_nan |= sample.isnan()

    def explains(self, found):
        """Samples seldom reach the ends of a range, so it is widened by half on either side."""
        found, low, high = found.double(), self._low, self._high
        margin = (high - low).nan_to_num(0, math.inf) / 2
        is_inside = (found == low) | ((low - margin <= found) & (found <= high + margin))
        is_undecided = (self._has_nan & ~low.isnan()) | margin.isinf()
        return is_inside | is_undecided | (self._has_nan & found.isnan())
