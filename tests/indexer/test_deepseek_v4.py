import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import DynamicCache, cache_utils

from posttrain.quant.indexer import attach_indexer, detach_indexer, indexer_loss
from tests.indexer.oracle import plain_scores
from tests.tiny_models import VOCAB_SIZE, tiny_model

SPARSE = "compressed_sparse_attention"
needs_shared_cache_layers = pytest.mark.skipif(
    not hasattr(cache_utils, "DynamicCompressedLayer"),
    reason="this transformers release cannot pad, reorder or compile DeepSeek-V4's compressed keys",
)


@pytest.fixture
def model():
    return tiny_model("deepseek_v4", layer_types=[SPARSE, SPARSE], eos_token_id=None)


@pytest.fixture
def ids():
    return torch.randint(VOCAB_SIZE, (2, 43))


def indexers(model):
    return [layer.self_attn.compressor.indexer for layer in model.model.layers]


def with_plain_scorers(model):
    """A copy whose own top-k, mask and cache meet the oracle's scores. Their low bits break ties to the lower key."""

    def score(scorer, arguments, _):
        queries, keys, hidden = arguments
        weights = scorer.weights_proj(hidden).float() * (scorer.weights_scaling * scorer.softmax_scale)
        scorer.exact = plain_scores(queries, keys, weights)
        rounded = scorer.exact.detach().bfloat16().double()
        return (rounded - (rounded.abs() + 1e-20) * 1e-9 * torch.arange(keys.shape[1])).to(queries.device)

    reference = copy.deepcopy(model)
    for indexer in indexers(reference):
        indexer.scorer.register_forward_hook(score)
    return reference


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def cache_keyword(model):
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@pytest.mark.parametrize("use_cache", [False, True])
def test_forward_and_backward_match_the_definition(model, ids, use_cache):
    reference, unrounded = with_plain_scorers(model), model(ids).logits
    attach_indexer(model)
    got, expected = (each(ids, labels=ids, use_cache=use_cache) for each in (model, reference))
    assert torch.equal(got.logits, expected.logits)
    assert not torch.equal(got.logits, unrounded)
    torch.testing.assert_close(gradients(model, got.loss), gradients(reference, expected.loss))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_every_path_gives_the_same_logits(device, dtype):
    model = tiny_model("deepseek_v4", layer_types=[SPARSE], num_hidden_layers=1, index_topk=1).to(device, dtype)
    ids = torch.randint(VOCAB_SIZE, (1, 13), device=device)
    expected = with_plain_scorers(model)(ids).logits
    attach_indexer(model)
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize("prompt_length", [2, 22])
def test_generation_with_a_packed_cache(model, ids, prompt_length):
    reference = with_plain_scorers(model)
    attach_indexer(model)
    cache = DynamicCache(config=model.config)
    options = {"max_length": 36, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got = model.generate(ids[:, :prompt_length], **options, **{cache_keyword(model): cache})
    expected = reference(got.sequences, use_cache=False).logits[:, prompt_length - 1 : -1]
    torch.testing.assert_close(torch.stack(got.logits, 1), expected, rtol=1e-4, atol=1e-4)
    for layer in cache.layers:
        keys = (getattr(layer, "compressed_states", None) or layer.compressed_kv)["indexer"]
        assert (keys.dtype, keys.shape[2]) == (torch.uint8, 17)


@needs_shared_cache_layers
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}])
def test_generation_from_padded_prompts(model, ids, options):
    mask = (torch.arange(22) >= torch.tensor([[0], [7]])).long()
    reference = with_plain_scorers(model)
    attach_indexer(model)
    options = options | {"attention_mask": mask, "max_new_tokens": 7, "pad_token_id": 0}
    assert torch.equal(model.generate(ids[:, :22], **options), reference.generate(ids[:, :22], **options))


@needs_shared_cache_layers
@torch.no_grad()
def test_the_indexer_compiles_into_one_graph(model, ids):
    attach_indexer(model)
    indexer = indexers(model)[0]
    arguments = torch.randn(2, 24, 64), torch.randn(2, 24, 32), torch.arange(24)[None], torch.arange(25).expand(2, -1)
    compiled = torch.compile(lambda cache: indexer(*arguments, cache), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(DynamicCache(config=model.config)), indexer(*arguments))


def test_attaching_changes_no_state_and_detaching_restores_the_model(model, ids):
    logits, keys, parameters = model(ids).logits, list(model.state_dict()), list(map(id, model.parameters()))
    attach_indexer(model)
    attach_indexer(model, loss="sparse")
    assert (list(model.state_dict()), list(map(id, model.parameters()))) == (keys, parameters)
    attached = model(ids).logits
    twin = copy.deepcopy(model)
    detach_indexer(model)
    assert torch.equal(model(ids).logits, logits)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(twin(ids).logits, attached)
    detach_indexer(twin)
    assert torch.equal(twin(ids).logits, logits)


def test_a_forward_that_another_library_installed_is_kept(model, ids):
    indexer, calls = indexers(model)[0], []
    own = indexer.forward
    indexer.forward = installed = lambda *args, **kwargs: calls.append(1) or own(*args, **kwargs)
    attach_indexer(model)
    model(ids)
    detach_indexer(model)
    assert calls == [1] and indexer.forward is installed


@pytest.mark.parametrize("loss", ["sparse", "dense"])
def test_the_loss_matches_the_definition_and_trains_only_indexers(model, ids, loss):
    reference, mask = with_plain_scorers(model), torch.rand(ids.shape) < 0.7
    for indexer in indexers(reference) if loss == "dense" else []:
        indexer.index_topk = 1000
    expected_output, layers = reference(ids, output_attentions=True), []
    for indexer, attention in zip(indexers(reference), expected_output.attentions, strict=True):
        scores = indexer.scorer.exact
        mass = attention.detach().sum(1)[..., -scores.shape[2] :].double()
        for row, weights in zip(scores[mask], mass[mask], strict=True):
            target = weights[weights > 0] / weights.sum()
            layers.append((target * (target.log() - row[weights > 0].log_softmax(0))).sum())
    expected = torch.stack(layers).mean()

    attach_indexer(model, loss=loss)
    assert torch.equal(model(ids).logits, expected_output.logits)
    got = indexer_loss(model, mask)
    torch.testing.assert_close(got, expected.float())
    expected_gradients = {name: grad for name, grad in gradients(reference, expected).items() if ".indexer." in name}
    assert len(expected_gradients) == sum(len(list(indexer.parameters())) for indexer in indexers(model))
    torch.testing.assert_close(gradients(model, got), expected_gradients)


def training_gradients(model, ids):
    return gradients(model, model(ids, labels=ids, use_cache=False).loss + indexer_loss(model))


@pytest.mark.parametrize("loss", ["sparse", "dense"])
def test_gradient_checkpointing(model, ids, loss):
    attach_indexer(model.train(), loss=loss)
    expected = training_gradients(model, ids)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(training_gradients(model, ids), expected)
    with pytest.raises(ValueError, match="no indexer loss is waiting"):
        indexer_loss(model)


def test_reentrant_checkpointing_trains_the_model_but_refuses_the_loss(model, ids):
    attach_indexer(model.train(), loss="sparse")
    expected = gradients(model, model(ids, labels=ids).loss)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.testing.assert_close(gradients(model, model(ids, labels=ids).loss), expected)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        indexer_loss(model)


def test_fsdp2(model, ids):
    attach_indexer(model.train(), loss="sparse")
    expected = training_gradients(copy.deepcopy(model), ids)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        got = {name: grad.full_tensor() for name, grad in training_gradients(model, ids).items()}
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(got, expected)


def test_a_sequence_too_short_for_any_key_has_no_loss(model, ids):
    attach_indexer(model, loss="sparse")
    model(ids[:, :3])
    loss = indexer_loss(model)
    assert loss == 0
    assert not any(grad.any() for grad in gradients(model, loss).values())


@pytest.mark.parametrize("loss", ["dense", "sparse"])
def test_the_loss_teaches_the_indexer_which_keys_attention_wants(loss):
    model = tiny_model("deepseek_v4", layer_types=[SPARSE], num_hidden_layers=1, vocab_size=8, index_topk=3)
    (indexer,) = indexers(model)
    model.requires_grad_(False)
    indexer.requires_grad_(True)
    held_out = torch.randint(8, (16, 48))

    @torch.no_grad()
    def share_of_the_best_selection():
        """Of dense attention's weight on its three favourite keys, how much the three selected keys have."""
        attach_indexer(model, loss="dense")
        mass = model(held_out, output_attentions=True).attentions[0].sum(1)[:, 31:, -12:]
        attach_indexer(model, loss=loss if loss == "sparse" else None)
        selected = model(held_out, output_attentions=True).attentions[0].sum(1)[:, 31:, -12:] > 0
        return (mass * selected).sum() / mass.topk(3).values.sum()

    before = share_of_the_best_selection()
    attach_indexer(model, loss=loss)
    optimizer, losses = torch.optim.Adam(indexer.parameters(), lr=1e-2), []
    for _ in range(80):
        model(torch.randint(8, (8, 48)))
        losses.append(indexer_loss(model))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    after = share_of_the_best_selection()
    assert losses[-1] < losses[0] / 3
    assert before < 0.7 and after > 0.9


def test_misuse_is_refused(model, ids):
    with pytest.raises(ValueError, match="no DeepSeek-V4"):
        attach_indexer(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="head_dim"):
        attach_indexer(tiny_model("deepseek_v4", index_head_dim=48))
    with pytest.raises(ValueError, match="loss must"):
        attach_indexer(model, loss=True)
    attach_indexer(model)
    with pytest.raises(ValueError, match="needs attach_indexer"):
        indexer_loss(model)

    attach_indexer(model, loss="sparse")
    cache = {cache_keyword(model): DynamicCache(config=model.config)}
    model(ids, **cache)
    with pytest.raises(ValueError, match="mask must"):
        indexer_loss(model, ids[:, 1:])
    model(ids, **cache)
    with pytest.raises(ValueError, match="cached prefix"):
        indexer_loss(model)
