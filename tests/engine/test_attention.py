import numpy as np
import pytest
import torch

from posttrain.models.attention import variant as variant_module
from posttrain.models.attention.variant import Variant
from posttrain.models.decoding import torch_attention
from posttrain.models.decoding.attention import lay_out
from posttrain.models.decoding.decoder import Span
from posttrain.models.decoding.pages import PagePool


def plain_attention(query, keys, values, variant):
    query, keys, values = (each.double().cpu().transpose(0, 1) for each in (query, keys, values))
    keys, values = (each.repeat_interleave(len(query) // len(each), 0) for each in (keys, values))
    scores = query @ keys.mT * variant.scale
    if variant.softcap:
        scores = variant.softcap * (scores / variant.softcap).tanh()
    visible = torch.ones(scores.shape[1:], dtype=torch.bool).tril().triu(1 - (variant.window or 10**6))
    masses = scores.exp() * visible
    drained = 0 if variant.sinks is None else variant.sinks.double().cpu().exp()[:, None, None]
    return (masses / (masses.sum(-1, keepdim=True) + drained) @ values).transpose(0, 1)


@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "key_size", "value_size", "window", "softcap", "sinks"),
    [
        (torch.float32, 6, 2, 16, 16, None, None, False),
        (torch.float32, 2, 2, 24, 10, 70, None, False),
        (torch.float32, 4, 2, 16, 16, 5, 2.0, True),
        (torch.float32, 18, 1, 8, 8, 1, None, True),
        (torch.bfloat16, 4, 2, 32, 32, 70, None, False),
        (torch.float16, 4, 2, 32, 32, 70, None, False),
    ],
)
def test_ragged_attention(device, monkeypatch, dtype, heads, key_heads, key_size, value_size, window, softcap, sinks):
    monkeypatch.setattr(torch_attention, "_COPY_BELOW", 0.7)
    monkeypatch.setattr(torch_attention, "_QUERY_BLOCK", 50)
    variant = Variant(0.3, window, softcap, torch.randn(heads, device=device) if sinks else None)
    shapes = (heads, key_size), (key_heads, key_size), (key_heads, value_size)
    states = {row: [torch.randn(140, *shape).to(device, dtype) for shape in shapes] for row in "abcd"}
    expected = {row: plain_attention(*each, variant) for row, each in states.items()}
    pool, lengths = PagePool(shapes[1:], dtype, device), {}
    # Rows cross page borders, sit out a pass, and leave holes.
    for stops in [{"a": 63, "b": 100, "c": 3}, {"a": 64, "b": 135, "d": 1}, {"a": 65, "b": 136, "c": 4}, {"b": 137}]:
        if len(stops) == 1:
            pool.drop("a")
        spans = [
            Span(row, list(range(index * 140, 560)), lengths.get(row, 0), stops[row])
            for index, row in enumerate("abcd")
            if row in stops
        ]
        for span in spans:
            pool.extend(span.row, span.stop)
        batch, last = lay_out(pool, spans)
        inputs = [torch.cat(each)[batch.token_ids] for each in zip(*states.values(), strict=True)]
        output = batch.attend(0, *inputs, variant).double().cpu()
        wanted = torch.cat(list(expected.values()))[batch.token_ids.cpu()]
        torch.testing.assert_close(output, wanted, atol=1e-5 if dtype == torch.float32 else 3e-2, rtol=0)
        assert batch.token_ids[last].tolist() == [span.tokens[span.stop - 1] for span in spans]
        lengths |= stops


@pytest.mark.parametrize("window", [None, 1, 64, 70])
@pytest.mark.parametrize("table", [[1, 2, 3], [2, 0, 1]], ids=["side by side", "scattered"])
def test_a_lone_row(table, window):
    variant, (query, keys, values) = Variant(0.3, window), (torch.randn(192, heads, 8) for heads in (6, 2, 2))
    pool, expected = PagePool([], torch.float32, query.device), plain_attention(query, keys, values, variant)
    planes = torch.randn(2, 4, 64, 2, 8)
    planes[:, table] = torch.stack([keys, values]).view(2, 3, 64, 2, 8)
    for position in (0, 63, 64, 69, 70, 133, 134, 191):
        reading = torch_attention.DecodeAttention(pool, np.array([table]), np.array([position]), window)
        output = reading.attend(query[position, None], *planes.flatten(1, 2), variant)
        torch.testing.assert_close(output[0].double(), expected[position], atol=1e-5, rtol=0)


@pytest.mark.parametrize("as_on_cuda", [False, True])
def test_prefill_hands_sdpa_no_expanded_keys(as_on_cuda, monkeypatch):
    """Some of its back ends give wrong results for a stride of zero."""
    seen, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, keys, values, *arguments, **options):
        seen.extend([keys, values])
        return sdpa(query, keys, values, *arguments, **options)

    monkeypatch.setattr(variant_module, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch.Tensor, "is_cuda", as_on_cuda)
    variant, states = Variant(0.3, None), [torch.randn(90, heads, 8) for heads in (6, 2, 2)]
    pool, expected = PagePool([(2, 8)] * 2, torch.float32, torch.device("cpu")), plain_attention(*states, variant)
    for start, stop in [(0, 50), (50, 90)]:
        pool.extend("a", stop)
        batch, _ = lay_out(pool, [Span("a", [0] * 90, start, stop)])
        output = batch.attend(0, *(state[start:stop] for state in states), variant)
        torch.testing.assert_close(output.double(), expected[start:stop], atol=1e-5, rtol=0)
    assert len(seen) == 4 and all(0 not in tensor.stride() for tensor in seen)
