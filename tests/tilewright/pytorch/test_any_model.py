"""Random modules mean the same under `torch.compile` as in eager, with our kernels in use."""

import os
import random
import re
from typing import NamedTuple

import pytest

import tilewright as tw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

# For a longer hunt: SEEDS=1000:3000 pytest tests/tilewright/pytorch/test_any_model.py
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:24").split(":")))
CALLS = 5
MOST_ROUNDINGS = 200  # they are drawn only until they explain the result
WEIGHT_CHANGES = [
    lambda weight: None,
    lambda weight: weight.mul_(2),
    lambda weight: weight.data[-1:].add_(1),
    lambda weight: weight.detach().view(-1)[-1:].fill_(3),
    lambda weight: setattr(weight, "data", weight.data + 1),
    lambda weight: weight.itemsize > 2 and weight.detach().numpy()[-1:].fill(0.25),
]


class Outcome(NamedTuple):
    """All that a caller can see of one call."""

    error: type | None
    forms: list  # of the results, the inputs and the buffers
    values: list


def outcome_of(torch, call, inputs, model):
    try:
        results, error = call(*inputs), None
    except (RuntimeError, IndexError, ValueError) as raised:
        results, error = (), type(raised)
    tensors = [*inputs, *model.buffers(), *results]
    identities, storages = list(map(id, tensors)), [id(t.untyped_storage()) for t in tensors]
    forms = [
        {
            "layout": (t.dtype, t.shape, t.stride(), t.storage_offset()),
            "is tensor": identities.index(id(t)),
            "shares with": storages.index(id(t.untyped_storage())),
            "flags": (t.requires_grad, t.is_inference(), t.untyped_storage().resizable()),
        }
        for t in tensors
    ]
    return Outcome(error, forms, [t.detach().clone() for t in tensors])


def play(torch, random_model, seed, wrap, may_infer=True):
    """Calls two instances of the model in turn, with new data and now and then new weights."""
    rng, outcomes = random.Random(seed), []
    inference = torch.inference_mode if may_infer else torch.no_grad
    with rng.choice([torch.no_grad] * 3 + [inference] * 2 + [torch.enable_grad])():
        models = [random_model.instance(seed + number) for number in range(2)]
        calls = list(map(wrap, models))
        for number in range(CALLS):
            which = rng.random() < 0.3
            with torch.no_grad():
                for weight in models[which].state_dict(keep_vars=True).values():
                    if number and weight.is_floating_point():
                        rng.choice(WEIGHT_CHANGES)(weight)
            inputs = random_model.draw_inputs(rng, is_tame=number == 0)
            torch.default_generator.manual_seed(number)
            outcomes.append(outcome_of(torch, calls[which], inputs, models[which]))
    return outcomes


def require_same_values(torch, random_model, seed, found, expected):
    from tests.tilewright.pytorch.rounding import OtherRounding, Range

    def values(outcomes):
        return {(n, m): value for n, o in enumerate(outcomes) for m, value in enumerate(o.values)}

    errors = [outcome.error for outcome in expected]
    found, expected = values(found), values(expected)
    ranges = {place: Range(value) for place, value in expected.items()}
    for rounding in map(OtherRounding, range(MOST_ROUNDINGS)):
        ranges = {p: r for p, r in ranges.items() if not r.explains(found[p]).all()}
        if not ranges:
            return

        def rounded(model, rounding=rounding):
            def call(*inputs):
                with rounding:
                    return model(*inputs)

            return call

        outcomes = play(torch, random_model, seed, rounded, may_infer=False)
        assert all(error or not o.error for o, error in zip(outcomes, errors, strict=True))
        for place, sample in values(outcomes).items():
            if place in ranges:
                ranges[place].add(sample)
    place = min(ranges)
    is_wrong = ~ranges[place].explains(found[place])
    pytest.fail(
        f"call {place[0]}, tensor {place[1]}: {int(is_wrong.sum())} of {is_wrong.numel()} differ, as "
        f"{found[place][is_wrong][:4].tolist()} for {expected[place][is_wrong][:4].tolist()}"
    )


@pytest.fixture(scope="module")
def tally(request):
    """For each model so far, whether a kernel ran after its first call."""
    used = []
    yield used
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print(f"\n{sum(used)} of {len(used)} random models used a kernel")
    assert len(used) < 20 or sum(used) > len(used) / 2


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_means_what_it_does_in_eager(torch, counts, tally, monkeypatch, seed):
    from tests.tilewright.pytorch.random_models import RandomModel
    from tilewright.pytorch import weights

    if seed % 2:  # as for a large model
        monkeypatch.setattr(weights, "_LARGEST_COMPARED_BYTES", 2 * weights._SAMPLE_BYTES)
    random_model, later_runs = RandomModel(seed), []
    print(random_model.source, *random_model.inputs, sep="\n")

    def compiled(model):
        fast = torch.compile(model, backend="tilewright", dynamic=seed % 3 == 0)

        def call(*inputs):
            runs, reports = counts.runs, len(tw.torch_reports())
            results = fast(*inputs)
            later_runs.append(counts.runs > runs and len(tw.torch_reports()) == reports)
            return results

        return call

    expected = play(torch, random_model, seed, lambda model: model)
    found = play(torch, random_model, seed, compiled)
    print(*tw.torch_reports(), sep="\n")
    if any(outcome.error is torch._dynamo.exc.TorchRuntimeError for outcome in found):
        pytest.skip("Dynamo refuses this model before any backend sees it")
    tally.append(any(later_runs))
    for ours, eagers in zip(found, expected, strict=True):
        # If two operators would raise, either one's error may come first.
        may_differ = (
            ours.error and eagers.error and len(re.findall(r"\bk\b", random_model.source)) > 2
        )
        assert (ours.error == eagers.error or may_differ) and ours.forms == eagers.forms
    require_same_values(torch, random_model, seed, found, expected)
