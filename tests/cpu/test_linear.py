from copy import deepcopy

import pytest
import torch

from posttrain.cpu import linear
from posttrain.cpu import matmul as cpu_matmul
from posttrain.quant import enable_qat
from posttrain.rollout import LocalEngine, Request, RolloutClient
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not cpu_matmul.HAS_ONEDNN, reason="needs oneDNN")


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(linear, "_LEAST_WEIGHTS", 0)
    plain = tiny_model("llama", attention_bias=True)
    plain.model.layers[0].self_attn.q_proj.requires_grad_(False)
    linear.speed_up_linears(fast := deepcopy(plain))
    assert "forward" in vars(fast.lm_head)
    return plain, fast


def assert_same_training(plain, fast):
    ids = torch.randint(100, (2, 9))
    for model in (plain, fast):
        model(ids, labels=ids).loss.backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("qat", [False, True])
def test_gradients_equal_torchs(pair, qat):
    for model in pair if qat else ():
        enable_qat(model, experts=False, linears="down_proj")
    assert_same_training(*pair)


def test_no_reordered_weight_outlives_sampling(pair, tmp_path):
    plain, fast = pair
    with RolloutClient(LocalEngine(fast), tmp_path) as client:
        client.generate([Request("a", [3, 4], 8)])
    for model in pair:
        model.lm_head.weight.data.mul_(2)
    assert_same_training(plain, fast)


@pytest.mark.parametrize("widths", [(), (48, 32)], ids=["oneDNN's layout", "panels"])
@pytest.mark.parametrize("outputs", [48, 96, 64, 50])
@pytest.mark.parametrize("rows", [(1,), (1, 7), (3, 5)])
def test_a_reordered_weight_gives_the_same_result(widths, outputs, rows, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_PANEL_WIDTHS", widths)
    inputs, weight, bias = torch.randn(*rows, 80)[..., ::2], torch.randn(40, outputs).T, torch.randn(outputs)
    product = cpu_matmul.linear(inputs, cpu_matmul.reorder(weight), bias)
    assert product.is_contiguous()
    torch.testing.assert_close(product, (inputs.double() @ weight.double().T + bias).float())


def test_a_second_derivative_is_refused_rather_than_wrong(pair):
    layer, inputs = pair[1].lm_head, torch.randn(3, 64, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(inputs).square().sum(), inputs, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
