"""Fails when torch or transformers moves a private part that posttrain uses, or changes what it means."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, T5Config
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

import posttrain
from posttrain import internals
from posttrain.cpu.matmul import HAS_ONEDNN
from tests.ranks import on_ranks
from tests.tiny_models import tiny_model

SOURCE = Path(posttrain.__file__).parent
NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}


def foreign_private_names(tree):
    """Those that a module takes from outside without defining them."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            (defined if ast.unparse(node.value) in ("self", "super()") else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            used.update(getattr(node, "module", "").split("."), *(alias.name.split(".") for alias in node.names))
    return {name for name in used - defined - NAMED_TUPLE if re.match("_[a-zA-Z]", name)}


def test_no_other_module_names_a_private_part():
    found = {}
    for path in SOURCE.rglob("*.py"):
        text = path.read_text()
        if re.search(r"^\s*(import|from) (torch|transformers)", text, re.MULTILINE):
            found[path.relative_to(SOURCE).as_posix()] = foreign_private_names(ast.parse(text))
    assert "_pytree" in found.pop("internals.py")
    of_trl = {"_ChunkedLogProbFunction", "_chunked_divergence_loss", "_compute_loss", "_metrics"}
    assert found.pop("integrations/trainers.py") == {*of_trl, "_get_per_token_logps_and_entropies"}
    assert not {path: names for path, names in found.items() if names}


def test_a_modules_tables_are_live():
    module = nn.Sequential(norm := nn.BatchNorm1d(2))
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    before, after = internals.forward_hooks(norm)
    internals.own_parameters(norm)["weight"] = plain = torch.ones(2)
    assert norm.weight is plain and internals.own_buffers(norm)["scratch"] is norm.scratch
    assert internals.own_modules(module) == {"0": norm} and internals.non_persistent_buffers(norm) == {"scratch"}
    with norm.register_forward_pre_hook(print), nn.modules.module.register_module_forward_hook(print):
        assert before and not after and any(internals.GLOBAL_FORWARD_HOOKS)
    version = internals.version_counter(plain)
    assert internals.version_counter(plain.add_(1)) > version
    with internals.reparametrize_module(module, {"0.bias": plain}):
        assert norm.bias is plain


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_where_wrappers_keep_things():
    layer, model = nn.Linear(2, 2), tiny_model("llama")
    wrapper = checkpoint_wrapper(layer)
    model.gradient_checkpointing_enable()
    assert getattr(torch.compile(layer), internals.COMPILED_MODULE) is layer
    assert getattr(wrapper, internals.CHECKPOINTED_MODULE) is layer
    for holder, name in zip((model.model.layers[0], wrapper), internals.CHECKPOINT_FUNCTIONS, strict=True):
        assert vars(holder)[name](torch.neg, torch.ones((), requires_grad=True)) == -1


@pytest.mark.parametrize("keeps", [False, True])
def test_autograds_state(keeps):
    seen, value = [], torch.ones((), requires_grad=True)
    value.register_hook(lambda _: seen.append(internals.backward_keeps_graph()))
    value.exp().backward(retain_graph=keeps)
    assert seen == [keeps] and not internals.saved_tensor_hooks()


@pytest.mark.parametrize(("reentrant", "expected"), [(False, (1, False)), (True, (0, True))])
def test_checkpoints_are_noticed(reentrant, expected):
    seen = []

    def note(value):
        with torch.autograd.graph.save_on_cpu():
            seen.append(internals.active_checkpoints())
        return value.exp()

    checkpoint(note, torch.ones((), requires_grad=True), use_reentrant=reentrant)
    assert seen == [expected] and internals.active_checkpoints() == (0, False)


def test_what_the_compiler_raises():
    with pytest.raises(internals.compile_error()):
        torch.compile(lambda value: print(value), fullgraph=True, backend="eager")(torch.ones(1))


def test_a_dispatch_mode_sees_the_operators():
    seen = []

    class Watch(internals.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    inputs, weight, ends = torch.randn(3, 8), torch.randn(2, 8, 8), torch.tensor([1, 3], dtype=torch.int32)
    with Watch():
        assert internals.has_dispatch_mode() and ends[0].item() == 1
        outputs = internals.grouped_mm(inputs, weight, ends)
    assert {internals.ITEM_OP, internals.GROUPED_MM_OP} <= set(seen) and not internals.has_dispatch_mode()
    torch.testing.assert_close(outputs, torch.cat([inputs[:1] @ weight[0], inputs[1:] @ weight[1]]))


def test_cpu_operators():
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    outputs, totals = internals.cpu_flash_attention(query, key, value, scale=1.0)
    torch.testing.assert_close(
        (outputs, totals), ((query @ key.mT).softmax(-1) @ value, (query @ key.mT).logsumexp(-1))
    )
    if HAS_ONEDNN:
        weight = key[0, 0]
        outputs = internals.onednn_linear(query, internals.onednn_reorder(weight, 8), None)
        torch.testing.assert_close(outputs, query @ weight.T)


def check_fsdp(_):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    module = nn.Sequential(nn.Linear(2, 2))
    before, policy = set(vars(module)), MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(module, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    assert internals.is_fsdp_managed(module[0]) and internals.fsdp_param_dtype(module) == torch.bfloat16
    assert all(name.startswith(internals.FSDP_ATTRIBUTE_PREFIXES) for name in set(vars(module)) - before)
    group = torch.distributed.group.WORLD
    assert internals.resolve_process_group(group.group_name) is group


def test_fsdp_and_process_groups():
    on_ranks(1, check_fsdp)


def test_transformers_attention_setting():
    model = tiny_model("llama")
    assert internals.uses_attention_interface(model) and internals.supports_attention_backend(model)
    with internals.using_attention(model.config, "eager"):
        assert model(torch.tensor([[1, 2]]), output_attentions=True).attentions[0].shape[2:] == (2, 2)
    assert internals.attention_implementation(model.config) == "sdpa"


def test_transformers_loading_and_saving(tmp_path):
    model = tiny_model("deepseek_v3")
    assert internals.auto_class_takes(AutoModelForCausalLM, model.config)
    assert not internals.auto_class_takes(AutoModelForCausalLM, T5Config())
    assert "e_score_correction_bias" in internals.always_fp32_patterns(model)
    assert internals.dtype_plan(model, torch.bfloat16)["e_score_correction_bias"] == torch.float32
    internals.set_weight_conversions(model, [WeightRenaming("stored", "lm_head")])
    assert list(revert_weight_conversion(model, {"lm_head.weight": torch.ones(1)})) == ["stored.weight"]
    assert internals.cached_file_or_none(str(tmp_path), "tokenizer.json") is None


def test_transformers_experts():
    experts, rows = tiny_model("mixtral").model.layers[0].mlp.experts, torch.randn(3, 8)
    expected = nn.functional.silu(rows[:, :4]) * rows[:, 4:]
    torch.testing.assert_close(internals.apply_gate(type(experts), experts, rows), expected)


def test_transformers_norm_after_experts():
    experts_class = pytest.importorskip("transformers.models.ergo.modeling_ergo").ErgoExperts
    experts = SimpleNamespace(post_expert_norm=torch.add)
    assert internals.apply_post_expert_norm(experts_class, experts, torch.tensor(1), torch.tensor(2)) == 3
