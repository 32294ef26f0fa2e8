import pytest
import torch
from transformers import AutoModelForCausalLM

from posttrain.models.packed_loading import load_mxfp4
from posttrain.quant import enable_qat, export_mxfp4, headroom_report
from tests.hub import download
from tests.qat.oracle import assert_equal, logits, rounded


@pytest.mark.download
def test_granite_from_the_hub_to_a_packed_checkpoint_and_back(tmp_path):
    folder = download("ibm-granite/granite-3.1-1b-a400m-instruct")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, num_hidden_layers=1)
    enable_qat(model)
    # Some rows of the first layer's gate_up_proj have decayed to 1e-30, beside rows of 0.06.
    assert [row.lossless for row in headroom_report(model)] == [False, True]
    export_mxfp4(model, tmp_path)
    loaded = load_mxfp4(tmp_path, torch.float32)
    dense, packed = (each.model.layers[0].block_sparse_moe.experts for each in (model, loaded))
    assert_equal(packed.packed_weight("gate_up_proj").dequantize()[-1], rounded(dense.gate_up_proj[-1]))
    torch.testing.assert_close(logits(loaded), logits(model), rtol=1e-4, atol=1e-3)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight

    hidden = torch.randn(4, 1024)
    routing = torch.arange(32).view(4, 8), torch.full((4, 8), 1 / 8)
    enable_qat(model, compute="fp8")
    with torch.no_grad():
        actual, expected = dense(hidden, *routing), packed(hidden, *routing)
    assert 0 < (actual - expected).norm() < expected.norm() / 8  # E4M3 moves an input by up to a sixteenth, twice
