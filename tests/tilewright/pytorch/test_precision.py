"""A lower precision, whether it is the backend's option, the module's dtype or autocast's."""

import pytest

import tilewright as tw
from tests.tilewright.test_precision import ERRORS

pytestmark = pytest.mark.slow


def network(torch):
    nn = torch.nn
    layers = (
        nn.Conv2d(8, 16, 3),
        nn.BatchNorm2d(16),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 64),
        nn.LayerNorm(64),
        nn.Linear(64, 24),
    )
    return nn.Sequential(*layers).eval(), torch.randn(3, 8, 6, 6)


def rows():
    return [row for report in tw.torch_reports() for row in report.rows]


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("precision", ERRORS)
def test_the_option_lowers_the_products_and_reports_the_error(torch, counts, precision):
    (model, x), (least, most) = network(torch), ERRORS[precision]
    fast = torch.compile(model, backend="tilewright", options={"precision": precision})
    fast(x)
    (region,) = rows()
    assert least < error(fast(x), model(x)) < most
    assert region.error == pytest.approx(error(fast(x), model(x)), rel=0.01)
    assert "error" in str(tw.torch_reports()[-1]).lower()
    model[-3].weight.mul_(-1)
    assert error(fast(x), model(x)) < most


def test_a_bfloat16_module_is_taken_whole(torch, counts):
    model, x = (each.bfloat16() for each in network(torch))
    fast = torch.compile(model, backend="tilewright")
    fast(x)
    assert [row.reason for row in rows()] == [None]
    assert fast(x).dtype == torch.bfloat16 and error(fast(x), model(x)) < 0.02 and counts.runs


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_gives_eagers_dtypes(torch, counts, is_inside):
    model, x = network(torch)

    def with_autocast(call):
        def run(x):
            with torch.autocast("cpu", torch.bfloat16):
                y = call(x)
            return y, y.float() @ model[-1].weight

        return run

    fast = torch.compile(with_autocast(model) if is_inside else model, backend="tilewright")
    fast = fast if is_inside else with_autocast(fast)
    fast(x)
    assert not [row.name for row in rows() if row.reason and "autocast" not in row.name]
    runs = counts.runs
    for found, expected in zip(fast(x), with_autocast(model)(x), strict=True):
        assert found.dtype == expected.dtype and error(found, expected) < 0.02
    assert counts.runs > runs
