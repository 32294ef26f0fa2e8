import numpy as np
import pytest
import torch
import torch.distributed as dist

from posttrain.models.deepseek_v4 import hidden_states
from posttrain.models.training import checkpoint_layer
from posttrain.parallel.context import Split
from posttrain.quant.indexer import attach_indexer, indexer_loss
from tests.deepseek_v4.support import assert_same_gradients, gradients, packed_row, scattered, small_model
from tests.ranks import on_ranks

ROWS = [([90, 3, 41, 50], [0, 0, 0, 21]), ([2], None)]


def splits(tokens, ranks):
    """In snake order, token by token, and with a rank that has only padding. Each rank's last place is padding."""
    place = np.arange(tokens)
    seats = place * 2 * ranks // tokens
    for owners in (np.minimum(seats, 2 * ranks - 1 - seats), place % ranks, place * (ranks - 1) // tokens):
        yield [np.append(place[owners == rank], tokens) for rank in range(ranks)]


def compare_with_one_rank(rank, trains_indexer):
    torch.manual_seed(0)
    model = small_model()
    if trains_indexer:
        attach_indexer(model, "sparse")
    for layer in model.model.layers:
        checkpoint_layer(layer)

    def with_indexer(loss):
        return loss + indexer_loss(model, reduction="sum") if trains_indexer else loss

    for lengths, shared in ROWS:
        token_ids, segments, _ = packed_row(lengths, shared)
        whole = hidden_states(model, token_ids, segments)
        weights = scattered(whole)
        expected = gradients(model, with_indexer((whole * weights).sum()))
        for places in splits(len(token_ids), dist.get_world_size()):
            own = places[rank][:-1]
            own_ids = torch.cat([token_ids[own], token_ids[:1]])
            hidden = hidden_states(model, own_ids, segments, places, dist.group.WORLD)[:-1]
            ours = gradients(model, with_indexer((hidden * weights[own]).sum()))
            for gradient in ours.values():
                dist.all_reduce(gradient)
            assert (hidden - whole[own]).norm() <= 1e-5 * whole[own].norm()
            assert_same_gradients(ours, expected)


def saved_bytes(model, *arguments):
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden_states(model, *arguments)
    return sum(saved.values()) - sum(saved.get(weight.data_ptr(), 0) for weight in model.parameters())


def share_of_activations(rank):
    model, (token_ids, segments, _) = small_model(sliding_window=32), packed_row([1024])
    split = Split.balanced(len(token_ids), dist.group.WORLD, token_ids.device)
    own = saved_bytes(model, split.own(token_ids, token_ids[0]), segments, split.places_of, split.group)
    return own / saved_bytes(model, token_ids, segments)


@pytest.mark.sweep
def test_each_rank_holds_its_share_of_the_activations():
    assert max(on_ranks(4, share_of_activations)) <= 1.2 / 4


@pytest.mark.sweep
@pytest.mark.parametrize(("ranks", "trains_indexer"), [(2, True), (4, False)])
def test_a_row_split_over_ranks_gives_one_ranks_results(ranks, trains_indexer):
    on_ranks(ranks, compare_with_one_rank, trains_indexer)
