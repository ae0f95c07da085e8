"""Writes small random PyTorch modules as source text, and draws awkward data for them.

A statement is drawn from the templates below and tried in eager, and kept if it runs. In a template,
`{a}` is an earlier value, `{b}` and `{c}` are others that it may broadcast with, `{n}` is a number,
`{d}` and `{e}` are dimensions of `{a}`, and `{w}` is a new weight as long as its rows.
"""

import math
import random
import warnings
from typing import NamedTuple

import torch
from torch import nn

POINTWISE = [
    *(f"{{a}}.{name}()" for name in ["relu", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "abs"]),
    *(f"{{a}}.{name}()" for name in ["floor", "sin", "cos", "neg", "reciprocal"]),
    *(f"F.{name}({{a}})" for name in ["gelu", "silu", "mish", "hardswish", "hardsigmoid", "relu6"]),
    *(f"{{a}} {sign} {{{other}}}" for sign in "+-*/" for other in "bbnw"),
    *(f"{{a}} ** {exponent}" for exponent in (2, 3, -1, -2, 0.5, -0.5, 1.5, 1.3, 0, 1)),
    "{n} - {a}", "{n} / {a}", "{a} * {b} + {c}", "F.gelu({a}, approximate='tanh')",
    "F.leaky_relu({a}, 0.2)", "{a}.clamp(-1, {n})", "{a}.clamp(min={b})", "torch.maximum({a}, {b})",
    "torch.minimum({a}, {b})", "torch.where({b} > 0, {a}, {c})", "torch.where({a} < {b}, {n}, {a})",
    "{a}.masked_fill({b} > 0.5, -math.inf)", "{a}.masked_fill({b} < 0, {n})",
    "torch.add({a}, {b}, alpha=2)", "{a} * ({b} > 0)", "F.elu({a}, 2)", "F.selu({a})",
    "F.glu({a}, {d})", "F.prelu({a}, {w}[:1])", "{a}.clamp_max({n})",
]  # fmt: skip
REDUCTIONS = [
    *(f"{{a}}.{name}({{d}}{keep})" for name in ("sum", "mean", "amax", "amin") for keep in ("", ", True")),
    "{a}.sum()", "{a}.mean(({d}, {e}))", "{a}.sum({d}, dtype=torch.float32)",
    "{a}.softmax({d})", "{a}.softmax(-1)", "{a}.log_softmax({d})", "(({a} + {b}) / 11.3).softmax(-1)",
    "F.layer_norm({a}, {a}.shape[-1:])", "F.layer_norm({a}, {a}.shape[-1:], {w}, {w})",
    "F.rms_norm({a}, {a}.shape[-1:], {w})", "F.normalize({a}, dim={d})",
    "F.cosine_similarity({a}, {b}, {d})", "{a}.norm(1, {d})", "{a}.var({d})", "{a}.std()",
    "{a}.max({d})[0]", "{a}.min({d}, True)[1]", "{a}.max()", "{a}.min({b})", "({a} > 1).any({d})",
    "({a} > -1).all()",
]  # fmt: skip
PRODUCTS = [
    "{a} @ {b}.transpose(-1, -2)", "{a}.transpose(-1, -2) @ {b}", "{a} @ {w}",
    "torch.baddbmm({c}[..., :1], {a}, {b}.mT, beta={n}, alpha=0.5)",
    "torch.einsum('...i,...i->...', {a}, {b})",
    "F.scaled_dot_product_attention({a}, {b}, {c})",
    "F.scaled_dot_product_attention({a}, {b}, {c}, is_causal=True)",
    "F.scaled_dot_product_attention({a}, {b}, {b}, {c}[..., :1] > {b}[..., :1].mT)",
    "F.scaled_dot_product_attention({a}, {b}, {b}, ({c}[..., :1] > {b}[..., :1].mT).to({a}.dtype)"
    " * torch.finfo({a}.dtype).min)",
    "F.max_pool2d({a}, 2, ceil_mode=True)", "F.max_pool2d({a}, 3, 2, 1)", "F.avg_pool2d({a}, 2)",
    "F.avg_pool2d({a}, 3, 2, 1, ceil_mode=True, count_include_pad=False)",
    "F.avg_pool2d({a}, 3, 2, 1, ceil_mode=True)", "F.adaptive_avg_pool2d({a}, 1)",
    "F.pad({a}, (1, 2), value={n})", "F.pad({a}, (-1, 1, 1, 0))",
]  # fmt: skip
# `{i}` and `{j}` are the sizes of the operand's second and last dimensions, and `{o}` is a new size.
LAYERS = [
    "Linear({j}, {o})", "Linear({j}, {j})", "Linear({j}, {o}, bias=False)", "LayerNorm({j})",
    "RMSNorm({j})", "Conv1d({i}, {o}, 2)", "Conv2d({i}, {o}, 3, padding=1)", "Conv2d({i}, {i}, 1)",
    "Conv2d({i}, {o}, 3, 2, 2, 2, bias=False)", "Conv2d({i}, {i}, 3, padding=1, groups={i})",
    "Conv2d({i}, {o}, 3, padding=1, padding_mode='circular')", "ConvTranspose2d({i}, {o}, 3, 2, 1)",
    "BatchNorm2d({i}).eval()", "BatchNorm1d({i}).eval()", "BatchNorm2d({i})", "InstanceNorm2d({i})",
    "GroupNorm(1, {i})", "GRUCell({j}, {o})", "ReLU(inplace=True)",
]  # fmt: skip
VIEWS = [
    "{a}.transpose({d}, {e})", "{a}.movedim({d}, 0)", "{a}.flatten()", "{a}.view(-1, {a}.shape[-1])",
    "{a}.reshape({a}.shape[0], -1)", "{a}.unsqueeze({d})", "{a}.squeeze()", "{a}[1:]", "{a}[..., ::2]",
    "{a}[0]", "{a}[:]", "{a}.expand(2, *{a}.shape)", "{a}[..., :1].expand_as({a})", "{a}.contiguous()",
    "{a}.clone()", "{a}.detach()", "{a}.chunk(2, {d})[-1]", "{a}.diagonal(0, {d}, {e})",
    "{a}.contiguous(memory_format=torch.channels_last)", "{a}.as_strided((2,), (1,))",
    "{a}.view(torch.int32)",
]  # fmt: skip
UPDATES = [
    "{a}.add_({b})", "{a}.mul_({n})", "{a}.relu_()", "{a}.sigmoid_()", "{a}.sub_({b}.clone())",
    "{a}.copy_({b})", "{a}.clamp_(min=0)", "{a}.masked_fill_({b} > 0, {n})", "{a}.div_({n})",
    "{a}[..., 0].zero_()", "{a}[1:].mul_(2)", "torch.add({a}, 1, out={b})", "({a} * 2).add_({b})",
    "({a} + 1).transpose_({d}, {e})", "{a}; {a}[0] = {n}", "{a}; {a} += {b}", "{w}.add_(1) * {a}",
]  # fmt: skip
INTEGERS_AND_MOVES = [
    "{a} > {b}", "{a} == {b}", "{a} >= {n}", "{a} != {n}", "{a} <= {b}", "{a} < {w}", "{a}.float()",
    "{a}.half()", "{a}.bfloat16()", "{a}.bool()", "({a} > 0).long() * {n}",
    "({a} > 0) & ({b} < 1)", "~({a} > 0) | ({b} > 1)", "({a} > 0).sum({d})", "({a} > 0).cumsum({d})",
    "{a}.cumsum({d})", "{a}.argmax({d})", "{a}.argmin()", "{a}.ceil()", "{a}.tril()", "{a}.triu(1)",
    "torch.cat([{a}, {b}], {d})", "torch.stack([{a}, {b}], {d})", "{a}.flip({d})", "{a}.repeat(2, 1, 1, 2)",
    "{a}.unbind({d})[-1] * 2", "{a}.split(2, {d})[-1] + 1", "{a}.select({d}, -1) - 1",
    "{a} * torch.arange({a}.shape[-1])", "{a} + torch.ones_like({b})", "{a} * {a}.new_full((), {n})",
    "{a} + {w}.sort()[0]", "{a}.index_select({d}, k)", "{a}.index_select({d}, -k)",
    "{a}[-k.sign()]", "{a}[:, k * 0]", "{a}[k * 0, -k.sign()]",
    "{a}[torch.arange({a}.shape[0]).flip(0)]", "{a}.gather({d}, ({a} > 0).long())",
    "F.embedding(({a} > 0).long() * k, {w}[:, None])", "F.pad({a}, (1, 1), 'replicate')",
    "F.pad({a}, (1, 1, 1, 0), 'reflect')", "F.interpolate({a}, scale_factor=1.7)",
    "F.interpolate({a}, (3, 5))", "({a} > 0).int() - ({b} > 0).int()", "{a}.roll(2, {d})", "{a}.roll(-1)",
    "F.pixel_shuffle({a}, 2)", "F.pixel_unshuffle({a}, 2)", "F.channel_shuffle({a}, 2)",
    "torch.logical_and({a} > 0, {b})", "({a} > 0).logical_not()",
]  # fmt: skip
LEFT_TO_PYTORCH = [
    "{a}.int()", "({a} / {n}).long()", "{a}.to(torch.int8)", "{a}.double()", "{a}.sort({d})[0]",
    "{a}.isnan()", "{a} + torch.rand({a}.shape)", "F.dropout({a})", "{a} * torch.tensor(3)",
    "{a}; {a}.index_select({d}, k)", "{a}; torch._assert_async(k[0] < 9)",
    "{a}; torch.linalg.cholesky(torch.eye(2) * (9 - k))", "{a}; torch._dynamo.graph_break()",
]  # fmt: skip
KINDS = [
    POINTWISE,
    REDUCTIONS,
    PRODUCTS,
    LAYERS,
    VIEWS,
    UPDATES,
    INTEGERS_AND_MOVES,
    LEFT_TO_PYTORCH,
]
KIND_WEIGHTS = [6, 3, 3, 4, 4, 4, 6, 2]
NUMBERS = [2, 3, 41, -1, 0, 0.5, 0.1, 1000.0, -2.5, 7.0, 1e-40, 1e30]
SIZES = [1, 2, 3, 4, 5, 7, 8, 17]
MAIN_DTYPES = [torch.float32] * 7 + [torch.float64, torch.float16, torch.bfloat16]
OTHER_DTYPES = [torch.int32, torch.int32, torch.int8, torch.int64, torch.bool, *MAIN_DTYPES[-4:]]
LAYOUTS = ["plain"] * 5 + ["transposed", "channels_last", "sliced", "broadcast"]
MOST_ELEMENTS = 3000


class Input(NamedTuple):
    shape: tuple
    dtype: torch.dtype
    layout: str  # one of LAYOUTS, or "alias" for a view of the first input


class RandomModel:
    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self._dtype = rng.choice(MAIN_DTYPES)
        shape = tuple(rng.choices(SIZES, k=rng.choice([1, 2, 2, 3, 4, 4, 4])))
        while math.prod(shape) > MOST_ELEMENTS / 4:
            shape = tuple(min(size, max(shape) - 1) for size in shape)
        self.inputs = [Input(shape, self._dtype, rng.choice(LAYOUTS))]
        for _ in range(rng.randint(0, 2)):
            own = shape if rng.random() < 0.6 else shape[rng.randint(0, len(shape)) :]
            dtype = self._dtype if rng.random() < 0.6 else rng.choice(OTHER_DTYPES)
            self.inputs.append(Input(own, dtype, rng.choice([*LAYOUTS, "alias"])))
        names = [f"x{number}" for number in range(len(self.inputs))]
        *tensors, k = self.draw_inputs(rng, is_tame=True)
        self._values = dict(zip(names, tensors, strict=True))
        self._scope = _scope() | {"self": nn.Module(), "k": k}
        self._members, self._lines = [], []
        count = rng.randint(2, 7)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            while len(self._lines) < count:
                self._try_statement()
        results = [*rng.choices(list(self._values), k=rng.randint(0, 3)), list(self._values)[-1]]
        self.source = "\n".join([
            "class Model(nn.Module):",
            "    def __init__(self):",
            "        super().__init__()",
            *(f"        {line}" for line in self._members),
            f"    def forward(self, {', '.join(names)}, k):",
            *(f"        {line}" for line in self._lines),
            f"        return {', '.join(results)},",
        ])  # fmt: skip
        exec(self.source, scope := _scope())
        self._class = scope["Model"]

    def instance(self, seed):
        torch.default_generator.manual_seed(seed)
        model = self._class()
        for name, buffer in model.named_buffers():
            if "running" in name:
                buffer.uniform_(0.5, 2)
        return model

    def draw_inputs(self, rng, is_tame):
        """The last is an index, which is sometimes out of range."""
        tensors = []
        for shape, dtype, layout in self.inputs:
            if layout == "alias":
                tensors.append(tensors[0][...])
            else:
                tensors.append(_laid_out(_data(rng, shape, dtype, is_tame), layout))
        return [*tensors, torch.tensor([0 if is_tame or rng.random() < 0.7 else 99])]

    def _try_statement(self):
        rng, names = self._rng, list(self._values)
        (kind,) = rng.choices(KINDS, KIND_WEIGHTS)
        for _ in range(8):  # many templates suit only some ranks
            a = names[-1] if rng.random() < 0.6 else rng.choice(names)
            members, text = self._filled(rng.choice(kind), kind is LAYERS, a, names)
            name, values = f"v{len(self._lines)}", dict(self._values)
            try:
                exec("\n".join([*members, f"{name} = {text}"]), self._scope, values)
            except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
                continue
            if 0 < values[name].numel() <= MOST_ELEMENTS:
                self._values[name] = values[name]
                self._members += members
                self._lines.append(f"{name} = {text}")
                return

    def _filled(self, template, is_layer, a, names):
        """Gives the lines that make the statement's weights, and the statement's expression."""
        rng, shape, members = self._rng, self._values[a].shape or (1,), []

        def member(value):
            name = f"self.m{len(self._members) + len(members)}"
            members.append(f"{name} = {value}")
            return name

        if is_layer:
            layer = template.format(i=shape[:2][-1], j=shape[-1], o=rng.choice(SIZES))
            return members, member(f"nn.{layer}.to({self._dtype})") + f"({a})"
        while "{w}" in template:
            kind = rng.choice(["Parameter", "Buffer"])
            weight = member(f"nn.{kind}(torch.randn({shape[-1]}).to({self._dtype}))")
            template = template.replace("{w}", weight, 1)
        b, c = rng.choices(names, k=2)
        d, e = rng.choices(range(-len(shape), len(shape)), k=2)
        return members, template.format(a=a, b=b, c=c, d=d, e=e, n=rng.choice(NUMBERS))


def _scope():
    return {"torch": torch, "nn": nn, "F": nn.functional, "math": math, "__name__": __name__}


def _data(rng, shape, dtype, is_tame):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    x = torch.randn(shape, dtype=torch.float64, generator=generator)
    if dtype is torch.bool:
        return x > 0
    if not dtype.is_floating_point:
        scale = 3 if is_tame else rng.choice([3, min(torch.iinfo(dtype).max / 8, 1e9)])
        return (x * scale).to(dtype)
    limits = torch.finfo(dtype)
    kind = (
        "normal"
        if is_tame
        else rng.choice(["normal", "special", "special", "scaled", "rows", "whole"])
    )
    if kind == "special":
        specials = [
            math.inf,
            -math.inf,
            math.nan,
            0.0,
            -0.0,
            limits.min,
            limits.max,
            limits.tiny / 8,
        ]
        for value in rng.sample(specials, rng.randint(1, 3)):
            x[torch.rand(shape, generator=generator) < rng.choice([0.02, 0.2])] = value
    elif kind == "scaled":
        x *= rng.choice([limits.tiny / 4, limits.tiny**0.5, 30, 1000, limits.max**0.5])
    elif kind == "rows" and shape:
        x = (x[..., :1] * rng.choice([1, 1000])).expand(shape).clone()
    elif kind == "whole":
        x = (x * 5).round() * rng.choice([1, 41])
    return x.to(dtype)


def _laid_out(x, layout):
    if layout == "transposed" and x.dim() > 1:
        return x.mT.contiguous().mT
    if layout == "channels_last" and x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    if layout == "sliced" and x.dim():
        return torch.cat([x, x], -1)[..., x.shape[-1] :]
    if layout == "broadcast" and x.dim():
        return x[:1].expand(x.shape)
    return x
