import math

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from posttrain.rollout.local.sampler import Sampler
from posttrain.rollout.request import Request

DRAWS = 20_000


def settings(**options):
    return Request("a", [0], **options)


def reference(logits, request):
    """Log-probabilities by transformers' own warpers."""
    scores = TemperatureLogitsWarper(float(request.temperature))(None, logits.double().cpu()[None])
    if request.top_k:
        scores = TopKLogitsWarper(request.top_k)(None, scores)
    if request.top_p < 1:
        scores = TopPLogitsWarper(request.top_p)(None, scores)
    return scores[0].log_softmax(0)


def draw(logits, request, seeds, positions):
    sampler = Sampler(len(logits), logits.device)
    token_ids, logprobs, _ = sampler(logits.expand(len(seeds), -1), [request] * len(seeds), seeds, positions)
    return torch.tensor(token_ids), torch.tensor(logprobs, dtype=torch.float64)


def chi_squared_p(outcomes, probabilities):
    """Outcomes that are expected fewer than ten times share one cell."""
    counts, expected = outcomes.bincount(minlength=len(probabilities)).double(), probabilities * len(outcomes)
    assert not counts[expected == 0].any()
    rare = expected < 10
    counts, expected = (torch.cat([each[~rare], each[rare].sum()[None]]) for each in (counts, expected))
    cells = expected > 0
    statistic = ((counts - expected)[cells].square() / expected[cells]).sum()
    return float(torch.special.gammaincc((cells.sum().double() - 1) / 2, statistic / 2))


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.6}, {"top_k": 20}, {"top_p": 0.8}, {"temperature": 1.5, "top_k": 40, "top_p": 0.7}],
    ids=str,
)
def test_distribution(options, varying, hardware):
    logits, request = torch.randn(101).mul(1.5).to(hardware), settings(**options)
    counting, fixed = list(range(DRAWS)), [7] * DRAWS
    token_ids, logprobs = draw(logits, request, *((counting, fixed) if varying == "seed" else (fixed, counting)))
    expected = reference(logits, request)
    assert chi_squared_p(token_ids, expected.exp()) > 1e-3
    torch.testing.assert_close(logprobs, expected[token_ids], atol=1e-5, rtol=0)


def test_the_chi_squared_test_sees_a_small_error():
    logits = torch.randn(101) * 1.5
    token_ids, _ = draw(logits, settings(temperature=1.05), list(range(DRAWS)), [0] * DRAWS)
    assert chi_squared_p(token_ids, reference(logits, settings()).exp()) < 1e-3


@pytest.mark.parametrize(("seed_step", "position_step"), [(0, 1), (1, 0), (1, -1)])
def test_neighbouring_seeds_and_positions_are_independent(seed_step, position_step):
    logits, seeds = torch.randn(9) * 0.5, range(0, 2 * DRAWS, 2)
    first, _ = draw(logits, settings(), list(seeds), [5] * DRAWS)
    second, _ = draw(logits, settings(), [seed + seed_step for seed in seeds], [5 + position_step] * DRAWS)
    probabilities = logits.double().softmax(0)
    assert chi_squared_p(first * 9 + second, probabilities.outer(probabilities).flatten()) > 1e-3


def test_rows_with_different_settings_do_not_affect_each_other(device):
    logits = torch.randn(6, 5000).to(device)
    options = [{}, {"temperature": 0}, {"top_k": 1}, {"top_p": 0.95}, {"top_k": 9000}, {"top_k": 300, "top_p": 0.1}]
    requests, seeds = [settings(**each) for each in options], [0, 1, 2, 3, 4, 2**63 - 1]
    token_ids, logprobs, _ = Sampler(5000, device)(logits, requests, seeds, [3] * 6)
    for row, request in enumerate(requests):
        assert token_ids[row] == draw(logits[row], request, [seeds[row]], [3])[0]
        expected = reference(logits[row], request if request.temperature else settings())
        assert logprobs[row] == pytest.approx(float(expected[token_ids[row]]), abs=1e-5)
    assert token_ids[1:3] == logits[1:3].argmax(1).tolist()


def test_choices_survive_rounding_in_the_logits():
    logits, seeds = torch.randn(5000), list(range(1000))
    before, after = (draw(each, settings(), seeds, seeds)[0] for each in (logits, logits + 1e-6 * torch.randn(5000)))
    assert torch.equal(before, after)


@pytest.mark.parametrize("temperature", [1e-300, 1e-8, 1.0, 1e300])
def test_extreme_temperatures_and_banned_tokens(temperature):
    logits = torch.tensor([-math.inf, 1e4, -math.inf, 9e3, -math.inf])
    token_ids, logprobs = draw(logits, settings(temperature=temperature), list(range(200)), [0] * 200)
    assert set(token_ids.tolist()) == ({1, 3} if temperature > 1 else {1})
    assert logprobs.exp().tolist() == pytest.approx([0.5 if temperature > 1 else 1.0] * 200)


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_p": 0.5}, {"top_k": 2}], ids=str)
@pytest.mark.parametrize("logits", [[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3], ids=str)
def test_unusable_logits_are_refused(logits, options):
    with pytest.raises(ValueError, match="request 'a' are NaN or infinite"):
        draw(torch.tensor(logits), settings(**options), [0], [0])
