import pytest
import torch

from posttrain.models.attention import packed as attention
from posttrain.models.attention.packed import Segments, packed_attention, take_rows
from posttrain.models.attention.variant import Variant

LENGTHS = [40, 1, 16, 17, 5]
# Each sample's length, and how much of it is the previous sample's.
ROWS = {
    "apart": (LENGTHS, [0] * 5),
    "short prefixes": ([40, 41, 9, 37, 13], [0, 3, 9, 0, 12]),
    "long prefixes": ([50, 52, 70, 70, 47, 46, 63], [0, 49, 45, 70, 40, 45, 17]),
}


def dense(query, key, value, lengths, shared, variant):
    """The whole row at once, in fp64, behind one mask."""
    key, value = key.repeat_interleave(2, dim=1), value.repeat_interleave(2, dim=1)
    visible, path, place = torch.zeros(key.shape[2], key.shape[2]), [], 0
    for length, start in zip(lengths, shared, strict=True):
        del path[start:]
        while len(path) < length:
            path.append(place)
            visible[place, path[-(variant.window or 999) :]] = 1
            place += 1
    scores = query @ key.mT * variant.scale
    weights = (variant.softcap * (scores / variant.softcap).tanh() if variant.softcap else scores).exp() * visible
    sinks = 0 if variant.sinks is None else variant.sinks.exp()[:, None, None]
    return (weights / (weights.sum(-1, keepdim=True) + sinks) @ value).transpose(1, 2)


def operands(tokens, **options):
    return [torch.randn(1, heads, tokens, 16, **options).requires_grad_() for heads in (4, 2, 2)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("window", [None, 1, 16, 17, 18, 40])
@pytest.mark.parametrize("options", [{}, {"scale": 0.4, "softcap": 2.0}, {"sinks": torch.tensor([-1.0, 0, 1, 3])}])
@pytest.mark.parametrize("row", ROWS)
def test_outputs_and_gradients_match_a_dense_mask(row, options, window, dtype, tolerance, hardware, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 16)
    lengths, shared = ROWS[row]
    variant, inputs = (
        Variant(**{"scale": 0.25, "window": window} | options),
        operands(sum(lengths) - sum(shared), dtype=dtype),
    )
    on_device = variant if variant.sinks is None else variant._replace(sinks=variant.sinks.to(hardware))
    ours = packed_attention(
        *(each.to(hardware) for each in inputs), Segments(lengths, hardware, shared), on_device
    ).cpu()
    theirs = dense(*(each.double() for each in inputs), lengths, shared, variant)
    upstream = torch.randn_like(theirs)
    results = [
        torch.cat([each.flatten() for each in (output, *torch.autograd.grad(output, inputs, upstream.to(output)))])
        for output in (ours, theirs)
    ]
    assert (results[0] - results[1]).norm() <= tolerance * results[1].norm()


@pytest.mark.parametrize(("window", "expected"), [(None, (-1, 0)), (8, (7, 0))])
def test_cuda_takes_one_flash_call_for_the_row(fake_cuda, monkeypatch, window, expected):
    from torch.nn.attention import varlen

    calls, real = [], varlen.varlen_attn
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(varlen, "varlen_attn", lambda *rest, **options: calls.append(options) or real(*rest, **options))
    inputs = operands(sum(LENGTHS), dtype=torch.bfloat16, device=fake_cuda.device)
    output = packed_attention(*inputs, Segments(LENGTHS, fake_cuda.device), Variant(0.3, window))
    assert calls == [{"scale": 0.3, "window_size": expected}]
    assert output.shape == (1, sum(LENGTHS), 4, 16)
    assert [each.shape for each in torch.autograd.grad(output.sum(), inputs)] == [each.shape for each in inputs]


@pytest.mark.parametrize("window", [None, 18])
@pytest.mark.parametrize("row", ROWS)
def test_the_flash_call_is_given_each_samples_keys(row, window, monkeypatch):
    from torch.nn.attention import varlen

    def kernel(query, key, value, starts, key_starts, longest, most_keys, *, scale, window_size):
        """As flash attention masks: query i stands at key i + keys - queries."""
        sizes, key_sizes, outputs = starts.diff().tolist(), key_starts.diff().tolist(), []
        assert (longest, most_keys, starts.dtype) == (max(sizes), max(key_sizes), torch.int32) and min(sizes) > 0
        for q, k, v in zip(query.split(sizes), key.split(key_sizes), value.split(key_sizes), strict=True):
            ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
            visible = (ahead <= window_size[1]) & ((window_size[0] < 0) | (ahead >= -window_size[0]))
            scores = torch.einsum("qhd,khd->hqk", q, k).mul(scale).masked_fill(~visible, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
        return torch.cat(outputs)

    monkeypatch.setattr(attention, "_has_flash_kernel", lambda *_: True)
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    (lengths, shared), variant = ROWS[row], Variant(0.3, window)
    inputs = operands(sum(lengths) - sum(shared), dtype=torch.float64)
    output = packed_attention(*inputs, Segments(lengths, torch.device("cpu"), shared), variant)
    torch.testing.assert_close(output, dense(*inputs, lengths, shared, variant))


def test_a_row_that_is_taken_many_times_loses_none_of_its_gradient():
    rows = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    take_rows(rows, torch.ones(1000, dtype=torch.long)).sum().backward()
    assert rows.grad.tolist() == [[0] * 3, [1000] * 3]
