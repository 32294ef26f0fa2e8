import gc
import weakref
from copy import deepcopy

import pytest
import torch
from torch import nn

from posttrain.quant import (
    PackedExperts,
    PackedLinear,
    disable_qat,
    enable_qat,
    pack_model,
    packed_copy,
    quantize,
    refresh_packed,
)
from posttrain.quant.indexer import attach_indexer, detach_indexer
from tests.qat.oracle import TOKENS, assert_close, assert_equal, dense_state, gradients, logits, rounded, rounded_model
from tests.tiny_models import MOE_ARCHITECTURES, tiny_model


@pytest.mark.parametrize("linears", [False, True])
@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
def test_the_copy_has_the_weights_and_logits_of_training(architecture, linears, hardware):
    plain = tiny_model(architecture).to(hardware)
    model = deepcopy(plain).train()
    names = enable_qat(model, linears=linears, scale_rule="floor")
    packed = packed_copy(model)
    assert_equal(dense_state(packed), rounded_model(plain, names, "floor").state_dict())
    assert_close(logits(packed), logits(model))
    assert {name for name, each in packed.named_modules() if isinstance(each, PackedExperts | PackedLinear)} == {*names}
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert not packed.training and not any(parameter.requires_grad for parameter in packed.parameters())


def test_every_code_path_gives_those_logits(device):
    model = tiny_model("gpt_oss", num_hidden_layers=1).to(device)
    expected = logits(rounded_model(model, ["model.layers.0.self_attn.o_proj"]))
    enable_qat(model, linears="o_proj")
    assert_close(logits(packed_copy(model)), expected)


def test_experts_never_wait_for_the_device(fake_cuda):
    experts = pack_model(tiny_model("gpt_oss", num_hidden_layers=1).model.layers[0].mlp.experts.to(fake_cuda.device))
    hidden, shares = (torch.empty(3, width, device=fake_cuda.device) for width in (64, 2))
    assert experts(hidden, shares.long(), shares).shape == hidden.shape


def test_generate_and_compile():
    model = tiny_model("mixtral", num_hidden_layers=1)
    expected, packed = rounded_model(model), packed_copy(model)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert_equal(packed.generate(TOKENS, **options), expected.generate(TOKENS, **options))
    packed.model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    assert_close(logits(packed), logits(expected))


@pytest.mark.parametrize("whole", [False, True])
def test_the_copy_of_a_compiled_model_runs_its_own_weights(whole):
    model = tiny_model("mixtral", num_hidden_layers=1)
    expected = logits(rounded_model(model))
    enable_qat(model)
    if whole:
        model = torch.compile(model, backend="eager")
    else:
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    packed = packed_copy(model)
    refresh_packed(packed, model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_close(logits(packed), expected)


def test_the_copy_keeps_an_indexer_that_can_be_detached():
    model = tiny_model("deepseek_v4")
    enable_qat(model)
    detached = logits(model)
    attach_indexer(model, loss="sparse")
    packed = packed_copy(model)
    assert_close(logits(packed), logits(model))
    detach_indexer(packed)
    assert_close(logits(packed), detached)


def test_packing_in_place_frees_the_masters():
    model = tiny_model("qwen3_moe").bfloat16()
    experts = model.model.layers[0].mlp.experts
    master, dense_bytes = weakref.ref(experts.down_proj), sum(weight.nbytes for weight in experts.parameters())
    expected = rounded_model(model).state_dict()
    assert pack_model(model) is model
    gc.collect()
    assert master() is None
    assert sum(tensor.nbytes for tensor in experts.state_dict().values()) == dense_bytes * 4.25 / 16
    assert_equal(dense_state(model), expected)


@pytest.mark.parametrize("architecture", ["granitemoe", "deepseek_v3"])
def test_refresh_follows_a_step_in_place(architecture):
    model = tiny_model(architecture)
    names = enable_qat(model, linears="o_proj")
    packed = packed_copy(model)
    before, addresses = logits(packed), [tensor.data_ptr() for tensor in packed.state_dict().values()]
    gradients(model)
    torch.optim.AdamW(model.parameters(), lr=0.02, fused=True).step()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_()
    assert_equal(logits(packed), before)

    refresh_packed(packed, torch.compile(model))
    disable_qat(model)
    assert_equal(dense_state(packed), rounded_model(model, names).state_dict())
    assert [tensor.data_ptr() for tensor in packed.state_dict().values()] == addresses


def test_a_bf16_copy_rounds_the_fp32_masters_directly():
    model = tiny_model("deepseek_v3")
    name = "model.layers.1.mlp.experts.gate_up_proj"
    master = model.get_parameter(name)
    assert not torch.equal(rounded(master).bfloat16(), rounded(master.bfloat16()))
    packed = packed_copy(model, torch.bfloat16)
    for _ in range(2):
        state = dense_state(packed)
        assert_equal(state[name], rounded(master).bfloat16())
        assert state["lm_head.weight"].dtype == logits(packed).dtype == torch.bfloat16
        assert state["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32
        refresh_packed(packed, model)


def test_refresh_refuses_another_model_before_writing():
    packed = packed_copy(tiny_model("mixtral"))
    state, more = deepcopy(packed.state_dict()), tiny_model("mixtral")
    enable_qat(more, linears="layers.1.*.o_proj")
    for model, message in [
        (tiny_model("mixtral", num_hidden_layers=3), "only the model has model.layers.2"),
        (tiny_model("mixtral", num_hidden_layers=1), "only the packed copy has model.layers.1"),
        (tiny_model("mixtral", intermediate_size=32), r"gate_up_proj is \[4, 64, 64\]"),
        (more, "o_proj.weight must be both quantized"),
    ]:
        with pytest.raises(ValueError, match=message):
            refresh_packed(packed, model)
    assert_equal(packed.state_dict(), state)
    with pytest.raises(ValueError, match="packed in the copy"):
        refresh_packed(more, packed)


def test_a_packed_model_refuses_what_would_lose_its_weights(tmp_path):
    packed = packed_copy(tiny_model("mixtral"))
    with pytest.raises(ValueError, match="use export_mxfp4"):
        packed.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="nothing to quantize"):
        enable_qat(packed)


def test_a_linear_layer_alone():
    layer, inputs = nn.Linear(64, 8), torch.randn(2, 3, 64)
    enable_qat(layer, linears=True)
    for packed in (PackedLinear(quantize(layer.weight), layer.bias), packed_copy(layer)):
        assert_close(packed(inputs), layer(inputs))
        assert set(packed.state_dict()) == {"weight_codes", "weight_scales", "bias"}
    with pytest.raises(ValueError, match="last axis"):
        PackedLinear(quantize(torch.randn(32, 32), dim=0))
