import copy

import pytest
import torch

from posttrain import internals
from posttrain.data import Sample
from posttrain.models import fusion
from posttrain.models.backbone import Backbone
from posttrain.models.training import checkpoint_layer
from posttrain.patching import Kind, find_patch
from tests.tiny_models import tiny_model

GATES = {
    "llama": "_gated",
    "qwen3": "_gated",
    "gemma2": "_gated",
    "phi3": "_gated_halves",
    "qwen3_moe": "_default_apply_gate",
    "gpt_oss": "_apply_gate",
}


def states_and_gradients(model, lengths):
    samples = [Sample.from_completion(str(length), [1], list(range(2, length))) for length in lengths]
    hidden = Backbone(model)(samples)
    parameters = list(model.model.parameters())
    return hidden, *torch.autograd.grad(hidden.sin().sum(), parameters, allow_unused=True, materialize_grads=True)


def fused_copy(model):
    fusion.fuse_layers(fused := copy.deepcopy(model))
    for layer in fused.model.layers:
        checkpoint_layer(layer)
    return fused


@pytest.mark.parametrize("architecture", GATES)
def test_norms_rope_and_gates_go_to_the_compiler_and_only_in_the_fused_model(architecture, monkeypatch):
    names = set()

    def call(function, *arguments, **options):
        names.add(function.__name__)
        return function(*arguments, **options)

    monkeypatch.setattr(fusion, "_LEAST_VALUES", 0)
    monkeypatch.setattr(internals, "call_compiled", call)
    fused = fused_copy(model := tiny_model(architecture))
    names.clear()
    expected = states_and_gradients(model, [9, 20])
    assert not names
    torch.testing.assert_close(states_and_gradients(copy.deepcopy(fused), [9, 20]), expected)
    assert names == {"forward", "_rope", GATES[architecture]}


def test_small_inputs_compile_nothing(monkeypatch):
    monkeypatch.setattr(internals, "call_compiled", lambda *_: pytest.fail("it compiled"))
    model = tiny_model("qwen3")
    torch.testing.assert_close(states_and_gradients(fused_copy(model), [9]), states_and_gradients(model, [9]))


@pytest.mark.parametrize(
    "forward",
    [
        lambda mlp, x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x).clamp(max=50)) * mlp.up_proj(x)),
        lambda mlp, x: mlp.down_proj(mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x)),
        lambda mlp, x: torch.dropout(mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)), 0.1, mlp.training),
        lambda mlp, x, scale: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)) * scale,
    ],
)
def test_an_mlp_that_computes_something_else_is_left_alone(forward, monkeypatch):
    model = tiny_model("llama").eval()
    monkeypatch.setattr(type(mlp := model.model.layers[0].mlp), "forward", forward)
    fusion.fuse_layers(model)
    assert find_patch(mlp, Kind.FASTER) is None and not mlp.training


@pytest.mark.parametrize(
    ("architecture", "backend", "device"),
    [
        ("qwen3", "aot_eager", "cpu"),
        pytest.param("qwen3_moe", "inductor", "cpu", marks=pytest.mark.sweep),
        *(pytest.param(name, "inductor", "cuda", marks=pytest.mark.gpu) for name in ("qwen3", "gpt_oss")),
    ],
)
def test_compiled_layers_match_under_checkpointing_and_a_new_length_compiles_nothing(
    architecture, backend, device, monkeypatch
):
    graphs, compile = [], torch.compile

    def counting(graph, inputs, options):
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
        graphs.append(graph)
        return compiled

    torch.compiler.reset()
    monkeypatch.setattr(fusion, "_LEAST_VALUES", 0)
    monkeypatch.setattr(internals, "_compiled", internals._compiled.__wrapped__)
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counting, **options))
    fused, counts = fused_copy(model := tiny_model(architecture).to(device)), []
    for lengths in ([9, 20], [31, 7, 12]):
        expected = states_and_gradients(model, lengths)
        torch.testing.assert_close(states_and_gradients(fused, lengths), expected, atol=1e-4, rtol=1e-4)
        counts.append(len(graphs))
    assert 4 <= counts[0] == counts[1] <= 12


@pytest.mark.sweep
def test_a_call_under_a_dispatch_mode_does_not_stop_later_ones_from_being_compiled(monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    def function(values):
        return values + torch.compiler.is_compiling()

    monkeypatch.setattr(internals, "_compiled", lambda function: torch.compile(function, backend="eager"))
    with FlopCounterMode(display=False):
        assert not internals.call_compiled(function, torch.zeros(2)).any()
    assert internals.call_compiled(function, torch.zeros(2)).all()


@pytest.mark.sweep
def test_a_function_whose_backward_pass_does_not_compile_runs_as_it_is(monkeypatch):
    from torch._inductor import compile_fx

    mixes_reductions = []

    def compile_only_forward(graph, inputs, is_backward=False, **_):
        mixes_reductions.append(torch._inductor.config.triton.mix_order_reduction)
        if is_backward:
            raise RuntimeError("out of resource: shared memory")
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    monkeypatch.setitem(vars(compile_fx), "_compile_fx_inner", compile_only_forward)
    values = torch.randn(5, 8, requires_grad=True)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        internals.call_compiled(lambda values: values.square().sum(1), values).sum().backward()
    assert torch.equal(values.grad, 2 * values) and mixes_reductions == [False, False]
