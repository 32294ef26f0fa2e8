import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from posttrain.data import Sample
from posttrain.models.backbone import Backbone
from posttrain.models.experts_load import ExpertsLoad
from posttrain.recipes import sft
from tests.recipes.support import assert_same_run, column, weights
from tests.saved_models import save_tiny
from tests.tiny_models import tiny_model

SAMPLES = [Sample.from_completion(str(count), range(5, 20), range(count, 3 * count)) for count in (4, 9)]


def watched(model, strength):
    load, backbone = ExpertsLoad(model, strength, None), Backbone(model)
    with load.watching():
        backbone.forward(SAMPLES)
    return load, load.count(backbone.paths, 10)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "qwen3_next"])
def test_the_auxiliary_loss_and_the_load_are_those_of_transformers_router_logits(architecture):
    model, expected, counts = tiny_model(architecture), 0, 0
    load, loss = watched(model, 3)
    for sample in SAMPLES:
        layers = model(sample.token_ids[None, :-1].long(), output_router_logits=True).router_logits
        expected += (len(sample) - 1) * sum(load_balancing_loss_func((logits,), 4, 2) for logits in layers) / 2
        counts += np.array([np.bincount(logits.topk(2).indices.flatten(), minlength=4) for logits in layers])
    expected = 3 * model.config.router_aux_loss_coef * expected / 10
    torch.testing.assert_close(loss, expected)
    embedding = model.get_input_embeddings().weight
    torch.testing.assert_close(torch.autograd.grad(loss, embedding), torch.autograd.grad(expected, embedding))
    metrics, halves = load.end_step(list, 2), counts.reshape(2, 2, 2).sum(2)
    assert metrics["balance_loss"] == pytest.approx(expected.item())
    assert metrics["expert_load_max"] == pytest.approx(counts.max() / counts.mean())
    assert metrics["expert_rank_load_max"] == pytest.approx(halves.max() / halves.mean())


def test_the_bias_evens_out_the_load():
    model, loads = tiny_model("deepseek_v3"), []
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.tensor([1.0, 0.9, 0, 0]))
    for _ in range(14):
        load, loss = watched(model, 40)
        loads.append(load.end_step(list, 1)["expert_load_max"])
    assert loss is None and loads[0] == 2 and min(loads[-3:]) < 1.4


def test_the_moved_bias_resumes_and_is_saved(sft_config, tmp_path):
    settings = {"student": save_tiny(tmp_path / "v3", "deepseek_v3"), "load_balancing": 50, "lr_schedule": "constant"}
    settings |= {"lr_warmup_steps": 0}
    sft(whole := sft_config("whole", **settings, steps=2))
    for steps in (1, 2):
        sft(resumed := sft_config("resumed", **settings, steps=steps))
    assert_same_run(whole, resumed)
    assert min(column(whole, "expert_load_max")) > 1
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    moved = weights(resumed)[name] - load_file(settings["student"] / "model.safetensors")[name]
    assert moved.abs().max() == pytest.approx(0.1)
