import pytest
import torch

from posttrain.models import packed_attention as attention
from posttrain.models.packed_attention import Segments, Variant, packed_attention

LENGTHS = [40, 1, 16, 17, 5]


def dense(query, key, value, variant):
    """The whole row at once, in fp64, behind one mask."""
    key, value = key.repeat_interleave(2, dim=1), value.repeat_interleave(2, dim=1)
    sample, place = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS)), torch.arange(sum(LENGTHS))
    distance = place[:, None] - place
    visible = (sample[:, None] == sample) & (distance >= 0) & (distance < (variant.window or 999))
    scores = query @ key.mT * (variant.scale or query.shape[-1] ** -0.5)
    weights = (variant.softcap * (scores / variant.softcap).tanh() if variant.softcap else scores).exp() * visible
    sinks = 0 if variant.sinks is None else variant.sinks.exp()[:, None, None]
    return (weights / (weights.sum(-1, keepdim=True) + sinks) @ value).transpose(1, 2)


def operands(**options):
    return [torch.randn(1, heads, sum(LENGTHS), 16, **options).requires_grad_() for heads in (4, 2, 2)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("window", [None, 1, 16, 17, 18, 40])
@pytest.mark.parametrize("options", [{}, {"scale": 0.4, "softcap": 2.0}, {"sinks": torch.tensor([-1.0, 0, 1, 3])}])
def test_outputs_and_gradients_match_a_dense_mask(options, window, dtype, tolerance, hardware, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 16)
    variant, inputs = Variant(window=window, **options), operands(dtype=dtype)
    on_device = variant if variant.sinks is None else variant._replace(sinks=variant.sinks.to(hardware))
    ours = packed_attention(*(each.to(hardware) for each in inputs), Segments(LENGTHS, hardware), on_device).cpu()
    theirs = dense(*(each.double() for each in inputs), variant)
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
    inputs = operands(dtype=torch.bfloat16, device=fake_cuda.device)
    output = packed_attention(*inputs, Segments(LENGTHS, fake_cuda.device), Variant(0.3, window))
    assert calls == [{"scale": 0.3, "window_size": expected}]
    assert output.shape == (1, sum(LENGTHS), 4, 16)
    assert [each.shape for each in torch.autograd.grad(output.sum(), inputs)] == [each.shape for each in inputs]
