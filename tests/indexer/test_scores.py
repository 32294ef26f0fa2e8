import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from posttrain.quant.indexer import (
    KeyCache,
    attention_kl,
    hadamard,
    index_scores,
    pack_keys,
    score_blocks,
    select_keys,
    top_k,
)
from posttrain.quant.indexer import scores as scores_module
from posttrain.quant.mxfp4 import quantize
from tests.indexer.oracle import plain_scores, random_inputs, rotated_and_rounded, sorted_top_k, sylvester


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(score_blocks, "BLOCK_DOTS", 512)
    monkeypatch.setattr(score_blocks, "MIN_BLOCK_KEYS", 48)
    monkeypatch.setattr(score_blocks, "_CPU_ROW_BLOCK_VALUES", 2048)
    monkeypatch.setattr(scores_module, "CPU_CHUNK_VALUES", 5000)
    monkeypatch.setattr(scores_module, "ACCELERATOR_CHUNK_VALUES", 5000)


def on_the_torch_path(monkeypatch, function, *tensors, **options):
    with monkeypatch.context() as patch:
        patch.setenv("POSTTRAIN_BACKEND", "torch")
        return function(*(tensor.cpu() for tensor in tensors), **options)


@pytest.mark.parametrize("shape", [(5, 1), (2,), (3, 7, 32), (1100, 128), (0, 64)])
def test_rotation_and_its_gradient(device, shape):
    x, upstream = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape, device=device)
    rotated = hadamard(x)
    rotated.backward(upstream)
    for got, source in ((rotated, x), (x.grad, upstream)):
        torch.testing.assert_close(got.cpu(), (source.cpu().double() @ sylvester(shape[-1])).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rotation_has_the_same_bits_on_every_path(device, dtype, monkeypatch):
    x = torch.randn(128, 40, device=device).to(dtype).T
    assert torch.equal(hadamard(x).cpu(), on_the_torch_path(monkeypatch, hadamard, x))
    assert torch.equal(hadamard(x[7]), hadamard(x)[7])


@pytest.mark.parametrize(
    ("heads", "dim", "dtype"), [(64, 128, torch.bfloat16), (5, 32, torch.float32), (1, 256, torch.float16)]
)
def test_scores_match_the_definition(device, small_blocks, monkeypatch, heads, dim, dtype):
    inputs = random_inputs(2, 5, 150, heads, dim, dtype, device)
    visible = torch.tensor([[0, 1, 50, 128, 100], [150, 129, 999, -3, 149]], device=device)
    wide = index_scores(*inputs, visible, dtype=torch.float32)
    torch.testing.assert_close(wide.cpu().double(), plain_scores(*inputs, visible), rtol=1e-6, atol=1e-4)
    assert torch.equal(wide.cpu(), on_the_torch_path(monkeypatch, index_scores, *inputs, visible, dtype=torch.float32))
    assert torch.equal(index_scores(*inputs, visible), wide.bfloat16())


def test_selection_is_the_top_of_the_scores(device, small_blocks):
    inputs = random_inputs(2, 5, 203, 4, 32, device=device)
    visible = torch.tensor([0, 3, 100, 202, 203], device=device)
    expected = sorted_top_k(plain_scores(*inputs, visible).bfloat16(), 20)
    assert torch.equal(select_keys(*inputs, 20, visible).cpu(), expected)


def test_a_query_scores_alike_in_a_prefill_and_alone_with_a_cache(device):
    queries, keys, weights = random_inputs(2, 35, 35, 24, 64, device=device)
    together = index_scores(queries, keys, weights, torch.arange(1, 36, device=device), dtype=torch.float32)
    cache = KeyCache(2, 64, device)
    for end in (1, 2, 3, 20, 21, 35):
        cached = cache.append(keys[:, len(cache) : end])
        alone = index_scores(queries[:, end - 1 : end], cached, weights[:, end - 1 : end], dtype=torch.float32)
        assert torch.equal(alone[:, 0], together[:, end - 1, :end])


def test_the_cache_holds_rounded_keys_in_four_and_a_quarter_bits():
    keys = torch.randn(2, 10, 128).bfloat16()
    with torch.inference_mode():
        cache = KeyCache(2, 128, capacity=10)
        cache.append(torch.cat([keys[:, :4], -keys[:, 4:]], dim=1))
    cache.truncate(4)
    for wrong in (keys[:1], keys[..., :64]):
        with pytest.raises(ValueError, match="this cache takes"):
            cache.append(wrong)
    with pytest.raises(ValueError, match="between 0 and 4"):
        cache.truncate(5)
    assert torch.equal(cache.append(keys[:, 4:]).dequantize(torch.float64), rotated_and_rounded(keys))
    assert cache.nbytes * 8 == keys.numel() * 4.25


def test_nan_shows_in_the_scores_that_it_touches(device):
    queries, keys, weights = random_inputs(1, 2, 9, 3, 32, device=device)
    keys[0, 5, 0] = torch.nan
    scores = index_scores(queries, keys, weights, torch.tensor([5, 9], device=device))
    assert scores.isnan().nonzero().tolist() == [[0, 1, 5]]


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_pass_straight_through(device, small_blocks, sparse):
    inputs = [each.requires_grad_() for each in random_inputs(2, 7, 90, 6, 32, device=device)]
    visible = torch.randint(91, (2, 7), device=device)
    among = torch.randint(-1, 95, (2, 7, 11), device=device) if sparse else None
    expected = plain_scores(*inputs, visible)
    if sparse:
        expected = torch.nn.functional.pad(expected, (0, 6), value=-torch.inf).gather(2, among.cpu() % 96)
    with torch.autocast(device.type, torch.bfloat16):
        scores = index_scores(*inputs, visible, among=among, dtype=torch.float32)
    torch.testing.assert_close(scores.cpu(), expected.float())
    upstream = torch.randn(scores.shape)
    got = torch.autograd.grad(scores, inputs, upstream.to(device))
    torch.testing.assert_close(got, torch.autograd.grad(expected, inputs, upstream.double()), rtol=1e-5, atol=5e-5)

    from_packed = index_scores(inputs[0], pack_keys(inputs[1]), inputs[2], visible, among=among, dtype=torch.float32)
    torch.testing.assert_close(torch.autograd.grad(from_packed, inputs[::2], upstream.to(device)), got[::2])


@pytest.mark.parametrize("sizes", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_inputs(device, sizes):
    inputs = [each.requires_grad_() for each in random_inputs(*sizes, 2, 32, device=device)]
    selected = select_keys(*inputs, 4)
    assert selected.shape == (*sizes[:2], 4) and (selected == -1).all()
    for among in (None, selected):
        scores = index_scores(*inputs, among=among)
        grads = torch.autograd.grad(attention_kl(scores, torch.ones_like(scores)).sum(), inputs)
        assert not any(grad.any() for grad in grads)


def test_compiles_into_one_graph():
    def loss(*inputs):
        scores = index_scores(*inputs, among=select_keys(*inputs, 5))
        return attention_kl(scores, torch.ones_like(scores)).sum()

    inputs = [each.requires_grad_() for each in random_inputs(2, 3, 20, 4, 32)]
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(*inputs), inputs) for each in (compiled, loss)))


def test_bf16_scores_keep_nearly_all_of_the_fp32_selection(hardware):
    inputs = random_inputs(1, 8, 1 << 14, 16, 128, device=hardware)
    exact = index_scores(*inputs, dtype=torch.float32).topk(512).indices[0]
    kept = [torch.isin(*rows).float().mean() for rows in zip(select_keys(*inputs, 512)[0], exact, strict=True)]
    assert torch.stack(kept).mean() > 0.99


def test_memory_does_not_follow_heads_times_queries_times_keys():
    inputs = [each.requires_grad_() for each in random_inputs(1, 128, 8192, 64, 32)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        select_keys(*inputs, 64)
        index_scores(*inputs).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= max(8 << 20, score_blocks.BLOCK_DOTS * torch.get_num_threads() * 4)


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.empty, torch.ops.aten.new_empty):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


def test_selection_on_a_gpu_is_chunked_and_never_reads_the_device(fake_cuda):
    def empty(*shape, dtype):
        return torch.empty(shape, dtype=dtype, device=fake_cuda.device)

    count, keys = 4096, 1 << 18
    queries, weights = empty(1, count, 64, 128, dtype=torch.bfloat16), empty(1, count, 64, dtype=torch.float32)
    packed = empty(1, keys, 64, dtype=torch.uint8), empty(1, keys, 4, dtype=torch.uint8)
    with LargestTensor() as largest:
        # On meta tensors the operator would run its shape function instead of this.
        selected = scores_module._select(queries, weights, *packed, empty(1, count, dtype=torch.int32), 1024)
    assert selected.shape == (1, count, 1024)
    assert largest.nbytes <= 256 << 20
    assert set(fake_cuda.launches) == {"_scores_kernel", "_top_k_kernel"}


def test_attention_kl_matches_torch_distributions():
    scores, attention = torch.randn(4, 6, requires_grad=True), torch.rand(4, 6, requires_grad=True)
    hidden = torch.arange(6) >= torch.tensor([[4], [4], [0], [6]])
    got = attention_kl(scores.masked_fill(hidden, -torch.inf), attention * torch.tensor([[1], [1e-20], [1], [0]]))
    categorical = torch.distributions.Categorical
    expected = torch.distributions.kl_divergence(categorical(attention[:2, :4]), categorical(logits=scores[:2, :4]))
    torch.testing.assert_close(got, torch.cat([expected, torch.zeros(2)]))
    got.sum().backward()
    torch.testing.assert_close(scores.grad, torch.autograd.grad(expected.sum(), scores)[0])
    assert attention.grad is None


QUERIES, KEYS, WEIGHTS = torch.ones(2, 3, 4, 32), torch.ones(2, 32, 32), torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: hadamard(torch.ones(96)), "power of two"),
        (lambda: hadamard(torch.ones(8192)), "up to 4096"),
        (lambda: hadamard(torch.ones(4, dtype=torch.int32)), "float32"),
        (lambda: pack_keys(KEYS[0]), "batch, keys, head_dim"),
        (lambda: KeyCache(1, 48), "head_dim"),
        (lambda: index_scores(QUERIES[0], KEYS, WEIGHTS), "queries must"),
        (lambda: index_scores(QUERIES[..., :16], KEYS[..., :16], WEIGHTS), "head_dim"),
        (lambda: index_scores(torch.ones(2, 3, 129, 32), KEYS, WEIGHTS), "128 heads"),
        (lambda: index_scores(QUERIES, KEYS[:1], WEIGHTS), "keys must"),
        (lambda: index_scores(QUERIES, quantize(KEYS, dim=1), WEIGHTS), "last axis"),
        (lambda: index_scores(QUERIES, KEYS, WEIGHTS[..., :1]), "weights must"),
        (lambda: index_scores(QUERIES, KEYS.to("meta"), WEIGHTS), "keys on meta"),
        (lambda: index_scores(QUERIES, KEYS, WEIGHTS, torch.ones(2, 3, dtype=torch.bool)), "visible must"),
        (lambda: index_scores(QUERIES, KEYS, WEIGHTS, torch.tensor([1, 2])), "visible must"),
        (lambda: index_scores(QUERIES, KEYS, WEIGHTS, among=top_k(KEYS.bfloat16(), 2)), "among must"),
        (lambda: index_scores(QUERIES, KEYS, WEIGHTS, dtype=torch.float16), "dtype must"),
        (lambda: select_keys(QUERIES, KEYS, WEIGHTS, -2), "k must"),
        (lambda: attention_kl(WEIGHTS, QUERIES), "one shape"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
