"""A region is as large as it can be, and the operators of usual models do not end one."""

import pytest

import tilewright as tw
from tests.tilewright.pytorch.test_meaning import agree, compiled

pytestmark = pytest.mark.slow

# Each is a function of an image `x`, and of `ids`, which are from 0 to 3.
EXPRESSIONS = [
    "F.embedding(ids, x[0, 0]) + x[0, 0].index_select(0, ids[0]).sum()",
    "x.gather(3, ids[None, None]) * x[:, ids[1]].sum() + x[ids[0] * 0, ids[1] - 4].mean()",
    "x[0, torch.arange(2)[:, None], torch.arange(4) - 2] * 2",
    "torch.cat([x, x.new_ones(1, 2, 6, 8)], 1) + torch.stack([x[:, 0], x[:, 1]] * 3, 1)",
    "sum(x.unbind(1)) + x.split([1, 3], 1)[0][:, 0] * x.chunk(3, 1)[-1][:, 1]",
    "torch.where((ids > 1) & ~(ids == 3) | (ids < 1), ids * 3 - 7, ids.cumsum(1))",
    "(x.argmax(1) + x.argmin() + (x >= 0.1).sum(1)).float() / 3",
    "x.flip(1, 3).repeat(2, 1, 2, 1).tril(1) + x.cumsum(2).ceil().triu().sum()",
    "F.pad(F.pad(x, (2, 1, 0, 3), 'reflect'), (1, 0, 2, 2), 'replicate')",
    "F.interpolate(x, scale_factor=1.3) + F.interpolate(x, (7, 10))",
    "F.interpolate(x, (9, 5), mode='bilinear') * F.interpolate(x, (9, 5), None, 'bilinear', True)",
    "F.interpolate(x[0], scale_factor=2.6, mode='linear')",
    "F.group_norm(x, 2, x[0, :, 0, 0], x[0, :, 1, 1]) + F.adaptive_avg_pool2d(x, (3, 2)).sum()",
    "x.half().float() * ids.to(torch.uint8)[0, 0] * x.bool()",
    "x.roll((2, -9), (2, 3)) + x.roll(5) * x.roll(4, 1)",
    "F.pixel_shuffle(F.channel_shuffle(F.pixel_unshuffle(x, 2), 2) * 2, 4) + 1",
    "F.normalize(x) + x.norm(1, 2, True) + x.std(3, keepdim=True) * x.var((1, 2), correction=0)",
    "x.max(0)[0] + x.min(-1, True).values * x.max()",
    "(x > 1).any(1).int() * (x > -2).all(-1, True).logical_not()",
    "F.glu(F.prelu(x, x[0, :, 0, 0]), 2) + F.selu(x[:, :, :3]) * F.elu(x[:, :, 3:], 2).clamp_max(1)",
    "torch.baddbmm(x[0, 0, 0, :6], x[0], x[0].mT, beta=2, alpha=0.5) + x[0, 0] @ x[0, 1, 0]",
    "torch.baddbmm(x[0, 0, 0, :6] / 0, x[0], x[0].mT, beta=0)",
    "F.scaled_dot_product_attention(x[0], x[0], x[0], x[0, :, :, :1] > 0)",
    "F.instance_norm(x, weight=x[0, :, 0, 0], bias=x[0, :, 1, 1])",
]


def rows():
    return [
        (row.name.split()[0], row.reason) for report in tw.torch_reports() for row in report.rows
    ]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_it_is_one_region(torch, counts, expression):
    model = eval(f"lambda x, ids: {expression}", {"torch": torch, "F": torch.nn.functional})
    first, then = ((torch.randn(1, 4, 6, 8), torch.randint(4, (3, 5))) for _ in range(2))
    agree(torch, counts, model, *first, then=then)
    assert [reason for _, reason in rows()] == [None]


@pytest.mark.parametrize("mask", [None, "src_key_padding_mask", "src_mask"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_encoder_layer_is_one_region(torch, counts, mask, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = torch.nn.TransformerEncoderLayer(
        8, 2, 12, activation=activation, batch_first=True, norm_first=norm_first
    ).eval()
    for weight in layer.parameters():
        weight.normal_(std=0.4)

    def model(x, hidden):
        return layer(x, **({mask: hidden} if mask else {}))

    hidden = torch.ones(5 if mask == "src_mask" else 3, 5, dtype=torch.bool).triu(1)
    then = torch.randn(3, 5, 8), torch.ones_like(hidden).tril(3).flip(0)  # with hidden rows
    agree(torch, counts, model, torch.randn(3, 5, 8), hidden, then=then)
    assert [row.reason for row in tw.torch_reports()[0].rows] == [None]
    assert "transformer_encoder_layer_fwd" in tw.torch_reports()[0].rows[0].name


def test_a_decoder_layer_is_one_region_though_its_attention_gives_no_weights(torch, counts):
    layer = torch.nn.TransformerDecoderLayer(8, 2, 12, batch_first=True).eval()
    agree(torch, counts, layer, torch.randn(2, 3, 8), torch.randn(2, 5, 8))
    assert [reason for _, reason in rows()] == [None]


def test_a_region_ends_only_where_it_must_wait_for_pytorch(torch, counts):
    def model(x, y):
        torch._assert(x.dim() == 2, "no matrix")
        first = x.exp()
        order = y.sort()[0]
        second = (first + order).sort()[0]
        return second.sin() + first.t(), x.cos()

    agree(torch, counts, model, torch.randn(3, 3), torch.randn(3, 3))
    assert [name for name, _ in rows()] == ["exp", "sin", "sort", "sort"]


def test_an_index_out_of_range_raises_eagers_error_even_if_it_is_negative(torch, counts):
    table = torch.nn.Embedding(5, 4)
    fast = compiled(torch, lambda ids: table(ids).relu())
    fast(torch.tensor([1, 2]))
    for wrong in (5, -1):
        with pytest.raises(IndexError, match="out of range"):
            fast(torch.tensor([0, wrong]))
    picked = compiled(torch, lambda ids: table.weight[ids].relu())
    picked(torch.tensor([1]))
    with pytest.raises(IndexError, match="out of bounds"):
        picked(torch.tensor([-6]))
    runs = counts.runs
    assert (
        torch.equal(fast(torch.tensor([4, 0])), table.weight[[4, 0]].relu()) and counts.runs > runs
    )


def test_a_model_that_amplifies_rounding_is_kept_in_parts(torch, counts):
    def model(x):
        for _ in range(8):
            x = (x * 40).sin()
        return x

    compiled(torch, model)(torch.randn(999))
    assert len(rows()) > 1 and not any(reason for _, reason in rows())
