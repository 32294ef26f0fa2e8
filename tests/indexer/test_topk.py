import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from posttrain.quant.indexer import top_k
from tests.indexer.oracle import sorted_top_k


def from_bits(bits):
    return torch.as_tensor(bits, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)


def hard_rows(width):
    ramp, noise = torch.linspace(-3, 3, width), torch.randn(width)
    rows = [
        noise,
        -noise.abs(),
        ramp,
        -ramp,
        torch.ones(width),
        torch.where(noise > 0, 0.0, -0.0),
        noise.round(),
        torch.where(noise > 3, noise, 1.0),
        (torch.arange(width) > width // 2).float(),
        (torch.arange(width) % 2048 < 40) + noise / 100,
        torch.where(noise > 3, -noise, -torch.inf),
        torch.full((width,), -torch.inf),
    ]
    every_pattern = from_bits(torch.randint(1 << 16, (width,)))
    many_nans = from_bits(torch.randint(0x7F70, 0x7FFF, (width,)))
    few_nans = torch.where(noise > 3, many_nans, noise.bfloat16())
    return torch.cat([torch.stack(rows).bfloat16(), torch.stack([every_pattern, many_nans, few_nans])])


@pytest.mark.parametrize(("width", "k"), [(1, 1), (37, 50), (5003, 100)])
def test_hard_rows_match_a_stable_sort(device, width, k):
    scores = hard_rows(width)
    assert torch.equal(top_k(scores.to(device), k).cpu(), sorted_top_k(scores, k))


def test_ties_span_the_tiles_of_a_long_row(device):
    scores = torch.randn(2, 70_001).mul(torch.tensor([[1], [30]])).round().bfloat16()
    assert torch.equal(top_k(scores.to(device), 600).cpu(), sorted_top_k(scores, 600))


@pytest.mark.parametrize(("width", "k"), [(1 << 16, 1024), (1 << 18, 512), (100_003, 1)])
def test_full_size(hardware, width, k):
    scores = hard_rows(width)
    assert torch.equal(top_k(scores.to(hardware), k).cpu(), sorted_top_k(scores, k))


SPECIAL_BITS = [0, 0x8000, 1, 0x8001, 0x3F80, 0xBF80, 0x7F7F, 0xFF7F, 0x7F80, 0xFF80, 0x7F81, 0x7FC0, 0xFF81, 0xFFFF]


@settings(max_examples=15)
@given(bits=st.lists(st.sampled_from(SPECIAL_BITS), min_size=1, max_size=70), k=st.integers(1, 40))
def test_special_values(device, bits, k):
    scores = from_bits(bits)
    assert torch.equal(top_k(scores.to(device), k).cpu(), sorted_top_k(scores, k))


def test_the_tie_rule_by_hand(device):
    scores = torch.tensor([1, 2, -torch.inf, 1, 3, 1], dtype=torch.bfloat16, device=device)
    assert top_k(scores, 3).tolist() == [0, 1, 4]
    assert top_k(scores, 7).tolist() == [0, 1, 3, 4, 5, -1, -1]


def test_views_are_read_and_left_unchanged(device):
    whole = torch.randn(2, 2, 90, device=device).bfloat16().requires_grad_()
    before = whole.clone()
    for view in (whole[..., 3:], whole[..., ::2], whole[0, 0].expand(2, -1), whole[0, :, :3].T):
        assert torch.equal(top_k(view, 2).cpu(), sorted_top_k(view, 2))
    assert torch.equal(whole, before)


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((3, 0), 2), ((3, 5), 0)])
def test_nothing_to_select(device, shape, k):
    assert top_k(torch.zeros(shape, dtype=torch.bfloat16, device=device), k).tolist() == [[-1] * k] * shape[0]


def test_compiles_into_one_graph():
    scores = torch.randn(3, 100).bfloat16()
    compiled = torch.compile(lambda x: top_k(-x, 7), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(scores), sorted_top_k(-scores, 7))


@pytest.mark.parametrize(
    ("scores", "k", "cause"),
    [
        (torch.zeros(4), 1, "bfloat16"),
        ([1.0], 1, "list"),
        (torch.zeros((), dtype=torch.bfloat16), 1, "last axis"),
        (torch.zeros(1, dtype=torch.bfloat16).expand(1 << 31), 1, "at most"),
        (torch.zeros(4, dtype=torch.bfloat16), -1, "k must"),
        (torch.zeros(4, dtype=torch.bfloat16), 1.0, "k must"),
    ],
)
def test_bad_input(scores, k, cause):
    with pytest.raises(ValueError, match=cause):
        top_k(scores, k)
