from copy import deepcopy

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from posttrain.cpu import norms
from tests.losses.oracle import relative_error
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("least_values", [0, 1 << 30])
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_outputs_and_gradients_equal_the_models_own(architecture, least_values, monkeypatch):
    monkeypatch.setattr(norms, "_LEAST_VALUES", least_values)
    plain, ids = tiny_model(architecture), torch.randint(100, (2, 9))
    for name, parameter in plain.named_parameters():
        if "norm" in name:
            nn.init.normal_(parameter, 0.5, 0.3)
    plain.model.layers[1].input_layernorm.requires_grad_(False)
    norms.speed_up_norms(fast := deepcopy(plain))
    assert "forward" in vars(fast.model.norm)
    ours, theirs = (model(ids, labels=ids) for model in (fast, plain))
    assert relative_error(ours.logits.detach(), theirs.logits.detach().double()) < 1e-5
    (ours.loss + theirs.loss).backward()
    for mine, own in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, own.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shift", [0, 100])
def test_a_wide_norm_is_as_exact_as_torchs_operators(shift):
    plain, values = LlamaRMSNorm(8192), torch.randn(2, 8192, 5).mT * torch.randn(8192).exp()
    upstream = torch.randn(values.shape) + shift
    norms.speed_up_norms(fast := deepcopy(plain))

    def results(function, values):
        output = function(values.requires_grad_())
        return output.detach(), *torch.autograd.grad(output, values, upstream.to(values))

    exact = results(lambda each: nn.functional.rms_norm(each, [8192], eps=1e-6), values.double())
    assert all(relative_error(*pair) < 1e-6 for pair in zip(results(fast, values), exact, strict=True))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, weight: nn.functional.layer_norm(x, [64], weight, eps=1e-6),
        lambda x, weight: weight * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda x, weight: weight * nn.functional.rms_norm(x.unflatten(-1, (2, 32)), [32], eps=1e-6).flatten(-2),
    ],
)
def test_a_norm_that_only_has_the_name_is_left_alone(formula):
    class OtherRMSNorm(LlamaRMSNorm):
        def forward(self, values):
            return formula(values, self.weight)

    norms.speed_up_norms(layer := OtherRMSNorm(64))
    assert "forward" not in vars(layer)
