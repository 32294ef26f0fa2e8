import pytest
import torch

from posttrain.models.decoding.decoder import Span
from posttrain.models.decoding.deepseek_v4 import CompressedDecoder, cache_bytes
from posttrain.quant.indexer import attach_indexer
from tests.deepseek_v4.support import SPARSE, small_model
from tests.tiny_models import VOCAB_SIZE


class Rows:
    """Extends rows, and checks each pass against transformers' logits for the whole of each row."""

    def __init__(self, model):
        self.model, self.decoder, self.tokens, self.lengths, self.logits = model, CompressedDecoder(model), {}, {}, {}

    def add(self, row, prefix=(), length=70):
        self.tokens[row] = [*prefix, *torch.randint(VOCAB_SIZE, (length - len(prefix),)).tolist()]
        self.lengths[row] = len(prefix)
        self.logits[row] = self.model(torch.tensor([self.tokens[row]], device=self.model.device)).logits[0]

    def extend(self, **counts):
        spans = [Span(row, self.tokens[row], self.lengths[row], self.lengths[row] + n) for row, n in counts.items()]
        expected = torch.stack([self.logits[span.row][span.stop - 1] for span in spans])
        torch.testing.assert_close(self.decoder.forward(spans), expected, rtol=1e-4, atol=1e-4)
        self.lengths |= {span.row: span.stop for span in spans}


def allocated(decoder):
    return sum(table.nbytes for pool in decoder._pools.values() for table in pool.tables.values())


@pytest.mark.parametrize("mxfp4", [False, True])
@torch.no_grad()
def test_rows_of_unequal_length_share_each_pass(mxfp4, hardware):
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
    model = small_model(rope_parameters=yarn, output_router_logits=True).to(hardware)
    if mxfp4:
        attach_indexer(model)
    rows = Rows(model)
    for row in "abc":
        rows.add(row)
    rows.extend(a=29, b=1)
    rows.extend(b=2, a=1, c=40)
    rows.decoder.fork("a", "d", 30)
    rows.add("d", rows.tokens["a"][:30])
    for _ in range(9):
        rows.extend(a=1, b=1, c=1, d=1)
    saved = rows.decoder.export("c", 49)
    rows.decoder.drop("a")
    rows.decoder.drop("c")
    rows.extend(d=3, b=30)
    rows.decoder.load("c", 49, *saved)
    rows.extend(c=9, d=17, b=1)
    assert allocated(rows.decoder) <= rows.decoder.bytes_for([39, 43, 58, 59])


@pytest.mark.parametrize("mxfp4", [False, True])
@torch.no_grad()
def test_decoding_rows_select_together_on_every_path(device, mxfp4, monkeypatch):
    model = small_model([SPARSE], index_topk=2).to(device)
    if mxfp4:
        attach_indexer(model)
    with monkeypatch.context() as quickly:
        quickly.delenv("POSTTRAIN_BACKEND", raising=False)
        rows = Rows(model)
        for row in "abc":
            rows.add(row, length=32)
        rows.extend(a=31, b=2, c=14)
    rows.extend(a=1, b=1, c=1)


@torch.no_grad()
def test_the_cache_is_as_small_as_planned_and_keeps_to_its_budget():
    model = small_model()
    decoder, (per_row, per_token) = CompressedDecoder(model), cache_bytes(model.config, torch.float32)
    assert decoder.bytes_for([400, 80]) == 2 * per_row + 480 * per_token
    decoder.forward([Span(row, [3] * 16, 0, 16) for row in range(8)])
    budget = decoder.bytes_for([16] * 8)
    assert allocated(decoder) <= budget and not decoder.reserve([16] * 8, budget)
    assert decoder.reserve([400], allocated(decoder) - 1) and allocated(decoder) == 0
