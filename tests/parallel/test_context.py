"""What each rank of a context group holds and computes, and what is refused."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from posttrain.data import Sample, SampleSlice
from posttrain.losses import Head
from posttrain.models.attention import split
from posttrain.models.backbone import Backbone
from posttrain.models.training import checkpoint_layer
from posttrain.parallel.layout import Layout
from posttrain.recipes import dry_run
from posttrain.teachers import TeacherPool
from tests.ranks import on_ranks
from tests.recipes.real_size import Meter
from tests.saved_models import save_tiny
from tests.tiny_models import tiny_model


def sample(id, length, prompt=5):
    token_ids = torch.randint(5, 90, (length,), generator=torch.Generator().manual_seed(length))
    return Sample(id, token_ids, torch.arange(length) >= prompt, {"place": torch.arange(length)})


def test_slices_divide_the_trained_tokens_and_the_others_evenly():
    whole = replace(sample("a", 50), loss_mask=torch.arange(50) % 7 > 4)
    slices = [SampleSlice.even(whole, rank, 4) for rank in range(4)]
    assert sorted(torch.cat([own.fields["place"] for own in slices]).tolist()) == list(range(50))
    assert torch.cat([own.positions[own.loss_mask] for own in slices]).equal(whole.loss_mask.nonzero().squeeze(1))
    assert [(len(own), own.trained_tokens) for own in slices] == [(13, 4), (12, 3), (13, 4), (12, 3)]
    assert all(own.fields["place"].untyped_storage().nbytes() == 8 * len(own) for own in slices)
    with pytest.raises(ValueError, match="change samples before they are distributed"):
        replace(slices[0], loss_mask=~slices[0].loss_mask).check()


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ((6, 4, 1, 1), r"--context-parallel 4 does not divide the run's 6 rank\(s\)$"),
        ((6, 1, 4, 1), "--expert-parallel 4 does not divide"),
        ((6, 1, 1, 4), "--replicas 4 does not divide"),
        ((8, 8, 4, 4), "the 2 rank.* of a replica"),
    ],
)
def test_a_layout_must_divide_the_ranks(layout, message):
    with pytest.raises(ValueError, match=message):
        Layout(*layout)


def test_a_model_that_does_not_suit_a_layout_is_refused_before_it_is_loaded(sft_config, models, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    recurrent, biased = save_tiny(tmp_path / "a", "lfm2"), save_tiny(tmp_path / "b", "deepseek_v3")
    for changes, message in [
        ({"student": recurrent, "context_parallel": 3}, "cannot split Lfm2ForCausalLM"),
        ({"expert_parallel": 3}, "needs fused MoE experts"),
        ({"student": models["moe"], "expert_parallel": 3}, "does not divide the 4 experts"),
        ({"load_balancing": 1}, "needs MoE experts"),
        ({"student": biased, "load_balancing": 1, "lora_rank": 2}, "an adapter cannot hold"),
    ]:
        with pytest.raises(ValueError, match=message):
            dry_run(sft_config(**changes))


class Metering(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.meter = Meter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {leaf.untyped_storage() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.untyped_storage() not in given:
                self.meter.see(leaf.untyped_storage())
        return result


def peak_and_work(backbone, samples):
    """Of a forward and a backward pass: the most bytes alive, and the pairs of a query and a key in all heads."""
    pairs, attend = [], split.packed_attention

    def counted(query, key, value, segments, variant):
        sizes = [size for run in segments.runs for size in zip(run.queries, run.keys, strict=True)]
        pairs.append(query.shape[1] * sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in sizes))
        return attend(query, key, value, segments, variant)

    with pytest.MonkeyPatch.context() as patch, Metering() as metering:
        patch.setattr(split, "packed_attention", counted)
        backbone.forward(samples).sum().backward()
    return metering.meter.peak, sum(pairs)


SHAPES = {
    "two key heads": {"intermediate_size": 224},
    "one key head": {"intermediate_size": 224, "num_key_value_heads": 1},
    "SmolLM2's": {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576, "intermediate_size": 1536},
}


def shares_of_one_rank(rank):
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    samples, results = [sample("a", 1200), sample("b", 300)], {}
    for name, checkpoints in [(name, checkpoints) for name in SHAPES for checkpoints in (False, True)]:
        torch.manual_seed(0)
        model = tiny_model("llama", **SHAPES[name])
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        for layer in model.model.layers if checkpoints else ():
            checkpoint_layer(layer)
        alone = peak_and_work(Backbone(model), samples)[0] if rank == 0 else None
        for group in (pairs[rank // 2], dist.group.WORLD):
            (backbone := Backbone(model)).split_over(group)
            slices = [SampleSlice.even(whole, group.rank(), group.size()) for whole in samples]
            results[name, checkpoints, group.size()] = alone, *peak_and_work(backbone, slices)
    return results


@pytest.mark.sweep
def test_a_rank_has_its_share_of_the_activations_and_of_the_causal_work():
    results = on_ranks(4, shares_of_one_rank)
    shares = {case: max(own[case][1] for own in results) * case[2] / alone for case, (alone, *_) in results[0].items()}
    assert max(shares.values()) <= 1.2, shares
    for case in shares:
        work = [own[case][2] for own in results]
        assert 0 < max(work) <= 1.01 * np.mean(work), case


def score_and_probe(rank, teacher):
    group, whole = dist.group.WORLD, sample("a", 45)

    def view(_, own):
        return Sample.from_completion(own.id, [7] * 30, own.token_ids[5:].tolist())

    with TeacherPool({"a": teacher}, view=view) as pool:
        pool.score([whole])
        expected = pool.hidden_states("a", whole)
    with TeacherPool({"a": teacher}, group=group, context=group, view=view) as pool:
        pool.score([own := SampleSlice.even(whole, rank, 2)])
        assert pool.counters.peak_cache_bytes == expected.nbytes / 2
        torch.testing.assert_close(pool.hidden_states("a", own), expected.chunk(2)[rank])
        assert pool.kl(pool.hidden_states("a", own), pool.head("a"), [own]).loss.abs() < 1e-6
        short = SampleSlice.even(sample("b", 6), rank, 2)  # one rank has none of its trained tokens
        pool.score([short])
        hidden = torch.ones(short.trained_tokens, 64)
        assert (pool.kl(hidden, Head(torch.zeros(160, 64)), [short]).loss > 0) == (rank == 0)
        assert pool.counters.cache_memory_bytes == 0

    # Within each sample of a row, it mixes each token's states with its predecessor's.
    def mix(_, arguments, options):
        earlier = arguments[0].roll(1, 1) * (options["position_ids"] > 0)[..., None]
        return (arguments[0] + earlier.nan_to_num(),), options

    model = tiny_model("llama")
    model.model.layers[0].register_forward_pre_hook(mix, with_kwargs=True)
    backbone = Backbone(model)
    assert backbone.packs
    with pytest.raises(ValueError, match="cannot split LlamaForCausalLM: its tokens meet outside attention"):
        backbone.split_over(group)

    # Its frequencies follow from the longest sample, whose end only one rank has.
    torch.manual_seed(0)
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=20)
    (backbone := Backbone(model)).split_over(group)
    ours = backbone.forward([own])
    torch.testing.assert_close(
        ours, model.model(whole.token_ids[None, :-1])[0][0, 4:].chunk(2)[rank], atol=1e-5, rtol=0
    )


def test_teachers_keep_only_their_slice_and_the_probe_refuses_other_mixing(models):
    on_ranks(2, score_and_probe, models["a"])
