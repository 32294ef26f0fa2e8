"""Models whose later layers reuse the keys and values of earlier ones, as the small Gemma 4 do."""

import pytest
import torch

from posttrain.models.backbone import Backbone
from posttrain.models.head import last_hidden_states
from posttrain.models.training import checkpoint_layer
from tests.data.samples import grouped
from tests.deepseek_v4.support import assert_same_gradients, gradients, scattered
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("architecture", ["gemma4_text", "gemma4"])
def test_they_pack_and_equal_each_sample_alone(architecture):
    torch.manual_seed(0)
    model, samples = tiny_model(architecture, num_hidden_layers=4, num_kv_shared_layers=2), grouped()
    alone = [last_hidden_states(model, sample.token_ids[None, :-1].long(), use_cache=False)[0] for sample in samples]
    expected = torch.cat([hidden[sample.loss_mask[1:]] for hidden, sample in zip(alone, samples, strict=True)])
    expected_gradients = gradients(model, (expected * scattered(expected)).sum())
    for layer in model.get_decoder().layers:
        checkpoint_layer(layer)
    backbone = Backbone(model)
    assert backbone.packs and backbone.shares
    ours = backbone(samples)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    assert_same_gradients(gradients(model, (ours * scattered(ours)).sum()), expected_gradients, 1e-4)
