"""What a run saves, held against transformers' and peft's own loaders."""

import json
import os
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from posttrain.export import check_export
from posttrain.models.architecture import text_model
from posttrain.models.loading.spec import student_spec
from posttrain.models.packed_loading import load_mxfp4
from posttrain.quant import export_mxfp4
from posttrain.recipes import SFTConfig, add_tokens
from posttrain.training.checkpoints import export, export_names
from posttrain.training.distributed import World
from posttrain.training.policy import Policy, adapt
from tests.saved_models import edit_json, load_as_published, save_tiny, tiny_tokenizer
from tests.tiny_models import PUBLISHED_ARCHITECTURES

ALONE = World(0, 1, torch.device("cpu"))
TOKENS = torch.arange(5, 25)[None]
FULL = os.getenv("POSTTRAIN_FULL_SWEEPS") == "1"


def changed_student(source, world=ALONE, **settings):
    """A student whose trained weights have all moved, with what `export` needs beside it."""
    config = SFTConfig(student=source, data=[], out="unused", **settings)
    spec = student_spec(source)
    student = Policy(spec, config, world)
    with torch.no_grad():
        for parameter in student.trained_parameters().values():
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            local.add_(torch.randn_like(local), alpha=0.05)
    inputs = SimpleNamespace(student=spec, tokenizer=spec.load_tokenizer(), end_ids=[2])
    return student, inputs, config


def saved(source, out, **settings):
    """Saves all that a run would, and returns the student's logits."""
    student, inputs, config = changed_student(source, **settings)
    check_export(student.model, inputs.student, config.qat)
    for name in export_names(config):
        (out / name).mkdir(parents=True)
        export(
            name, out / name, student, inputs, getattr(torch, config.save_dtype or config.compute_dtype("cpu")), ALONE
        )
    return logits(student.model)


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits


def read_json(path):
    return json.loads(path.read_text())


def tensors(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def shapes(folder):
    return {key: tensor.shape for key, tensor in tensors(folder).items()}


def rewrite(folder, change):
    save_file(change(tensors(folder)), folder / "model.safetensors", {"format": "pt"})


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


KINDS = PUBLISHED_ARCHITECTURES if FULL else ["qwen3_5_moe", "gemma3", "mixtral"]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_the_model_is_the_source_with_the_trained_weights(kind, lora_rank, tmp_path):
    source = save_tiny(tmp_path / "source", kind)
    expected, folder = saved(source, tmp_path, lora_rank=lora_rank), tmp_path / "model"
    assert shapes(folder) == shapes(source)
    assert read_json(folder / "config.json") == read_json(source / "config.json")
    before, after = tensors(source), tensors(folder)
    untrained = [key for key in before if any(part in key for part in ("visual", "vision", "projector"))]
    assert all(torch.equal(before[key], after[key]) for key in untrained)
    assert_close(logits(load_as_published(folder)), expected)
    base = load_as_published(source)
    assert (logits(base) - expected).abs().max() > 0.01
    if lora_rank:
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert_close(logits(adapted), expected)
        assert sum(".lora_" in name for name in adapted.state_dict()) == len(tensors(tmp_path / "adapter"))


@pytest.mark.parametrize("kind", ["qwen3_5", *["llama4"] * FULL])
def test_an_adapter_on_a_wrapper_finds_its_class_and_can_be_trained_further(kind, tmp_path):
    source = save_tiny(tmp_path / "source", kind)
    expected = saved(source, tmp_path / "first", lora_rank=2, lora_targets=["q_proj", "lm_head"])
    adapter = tmp_path / "first" / "adapter"
    assert_close(logits(peft.AutoPeftModel.from_pretrained(adapter)), expected)
    expected = saved(adapter, tmp_path, lora_rank=2)
    assert shapes(tmp_path / "model") == shapes(source)
    assert not (tmp_path / "model" / "adapter_config.json").exists()
    assert_close(logits(load_as_published(tmp_path / "model")), expected)
    assert_close(logits(peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")), expected)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("gpt2", lambda key, tensor: (key.removeprefix("transformer."), tensor)),
        ("qwen3_vl_moe", lambda key, tensor: (key, tensor.mT.contiguous() if ".experts." in key else tensor)),
        ("granitemoe", lambda key, tensor: (key.replace("model.embed_tokens", "lm_head"), tensor)),
    ],
)
def test_other_spellings_that_transformers_loads_are_kept(kind, change, tmp_path):
    source = save_tiny(tmp_path / "source", kind, moe_intermediate_size=96)  # so that no expert is square
    rewrite(source, lambda stored: dict(change(*item) for item in stored.items()))
    expected = saved(source, tmp_path)
    assert shapes(tmp_path / "model") == shapes(source)
    assert_close(logits(load_as_published(tmp_path / "model")), expected)


def test_many_experts_keep_their_order_and_unused_layers_stay(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_moe", num_experts=12)
    untrained = {"mtp.fc.weight": torch.randn(8, 8), "mtp.map": torch.arange(3)}
    rewrite(source, lambda stored: stored | untrained)
    expected = saved(source, tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model")), expected)
    torch.testing.assert_close({key: tensors(tmp_path / "model")[key] for key in untrained}, untrained, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", ["lm_head"]), ("gemma3", ["embed_tokens"]), ("qwen3_5", ["embed_tokens", "lm_head"])],
)
def test_merging_into_tied_weights_unties_them(kind, targets, tmp_path):
    source = save_tiny(tmp_path / "source", kind, tie_word_embeddings=True)
    expected = saved(source, tmp_path, lora_rank=2, lora_targets=["q_proj", *targets])
    merged = load_as_published(tmp_path / "model")
    assert not merged.config.tie_word_embeddings and not merged.config.get_text_config().tie_word_embeddings
    assert_close(logits(merged), expected)
    assert_close(logits(peft.PeftModel.from_pretrained(load_as_published(source), tmp_path / "adapter")), expected)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, "float32"),
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"dtype": "bfloat16", "save_dtype": "float32"}, "float32"),
        ({"save_dtype": "bfloat16"}, "bfloat16"),
    ],
)
def test_dtypes(settings, dtype, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_5")
    rewrite(source, lambda stored: {key: tensor if "A_log" in key else tensor.half() for key, tensor in stored.items()})
    edit_json(source / "config.json", lambda config: config.update(torch_dtype="float16"))
    saved(source, tmp_path, lora_rank=2, **settings)
    for key, tensor in (tensors(tmp_path / "model") | tensors(tmp_path / "adapter")).items():
        assert tensor.dtype == (torch.float32 if "A_log" in key else getattr(torch, dtype))
    config = read_json(tmp_path / "model" / "config.json")
    assert config["dtype"] == config["torch_dtype"] == config["text_config"].get("dtype", dtype) == dtype


def test_side_files_are_kept_and_other_weights_are_not(tmp_path):
    source = save_tiny(tmp_path / "source", shard_size="50KB")
    (source / "generation_config.json").write_text('{"temperature": 0.5, "do_sample": false, "eos_token_id": 1}')
    own = {path.name for path in source.iterdir() if "safetensors" not in path.name}
    kept = {"LICENSE", "preprocessor_config.json", "encoding/encoding.py", "additional_chat_templates/rag.jinja"}
    dropped = {"pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", "model.gguf", ".env"}
    dropped |= {"posttrain.json", "original/params.json", "original/consolidated.00.pth", ".git/config", "run/run.json"}
    dropped |= {"train.jsonl", "data/train.parquet"}
    for name in kept | dropped:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    saved(source, tmp_path)
    folder = tmp_path / "model"
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert names == own | kept | {"model.safetensors"}
    for name in (own | kept) - {"config.json", "generation_config.json"}:
        assert (folder / name).read_bytes() == (source / name).read_bytes()
    assert read_json(folder / "generation_config.json") == {"temperature": 0.5, "do_sample": False, "eos_token_id": [2]}


def test_a_quantized_source_comes_back_dense(tmp_path):
    source = save_tiny(tmp_path / "source")
    dense = shapes(source) | {"mtp.fc.weight": (8, 8)}

    def in_fp8(stored):
        stored["mtp.fc.weight"] = torch.ones(8, 8)
        for key in [key for key in stored if key.endswith(("proj.weight", "fc.weight"))]:
            stored[key], stored[f"{key}_scale_inv"] = (
                (stored[key] * 4).to(torch.float8_e4m3fn),
                torch.full((1, 1), 0.25),
            )
        return stored

    rewrite(source, in_fp8)
    declared = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    edit_json(source / "config.json", lambda config: config.update(declared))
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    expected, folder = saved(source, tmp_path), tmp_path / "model"
    assert shapes(folder) == dense
    assert torch.equal(tensors(folder)["mtp.fc.weight"], torch.ones(8, 8))
    assert "quant" not in (folder / "config.json").read_text()
    assert not (folder / "hf_quant_config.json").exists()
    assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), expected)


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "granitemoe", *["gemma4"] * FULL])
def test_experts_that_only_a_quantizer_stores_one_by_one_come_back_fused(kind, tmp_path):
    source = save_tiny(tmp_path / "source", kind)
    saved(source, tmp_path / "first", qat=True)
    expected = saved(tmp_path / "first" / "model-mxfp4", tmp_path)
    assert shapes(tmp_path / "model") == shapes(source)
    assert_close(logits(load_as_published(tmp_path / "model")), expected)


def test_an_untrained_tensor_in_undeclared_fp8_is_refused(tmp_path):
    source = save_tiny(tmp_path / "source")
    rewrite(source, lambda stored: stored | {"mtp.fc.weight": torch.ones(8, 8).to(torch.float8_e4m3fn)})
    with pytest.raises(ValueError, match=r"mtp\.fc\.weight is stored as torch\.float8"):
        saved(source, tmp_path)


def test_an_adapter_leaves_its_bases_processor_template(tmp_path):
    source = save_tiny(tmp_path / "source")
    (source / "chat_template.json").write_text('{"chat_template": "with images"}')
    saved(source, tmp_path / "first", lora_rank=1)
    saved(tmp_path / "first" / "adapter", tmp_path / "same")
    assert read_json(tmp_path / "same" / "model" / "chat_template.json") == {"chat_template": "with images"}
    tiny_tokenizer(template="another").save_pretrained(tmp_path / "first" / "adapter")
    saved(tmp_path / "first" / "adapter", tmp_path)
    assert not (tmp_path / "model" / "chat_template.json").exists()
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == "another"


@pytest.mark.parametrize("fused", [False, True])
def test_the_packed_export_is_the_source_too(fused, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_5_moe")
    if fused:  # as it was released
        load_as_published(source).save_pretrained(source, save_original_format=False)
    expected, folder = saved(source, tmp_path, qat=True), tmp_path / "model-mxfp4"
    assert shapes(tmp_path / "model") == shapes(source)
    assert_close(logits(load_as_published(tmp_path / "model")), expected)
    assert_close(logits(load_mxfp4(folder, torch.float32)), expected)
    packed, dense = (load_as_published(path).state_dict() for path in (folder, tmp_path / "model"))
    torch.testing.assert_close(packed, dense, atol=0, rtol=0, check_dtype=False)
    assert {key for key in shapes(source) if ".experts." not in key} < shapes(folder).keys()


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v4"])
def test_an_mxfp4_source_keeps_its_keys_when_it_is_packed_again(kind, tmp_path):
    source = save_tiny(tmp_path / "source", kind)
    model = load_as_published(source)
    (source / "model.safetensors").unlink()
    export_mxfp4(model, source)
    if kind == "deepseek_v4":
        mtp = {key.replace("layers.1", "mtp.0"): tensor for key, tensor in tensors(source).items() if "layers.1" in key}
        rewrite(source, lambda stored: stored | mtp)
    saved(source, tmp_path, qat=True)
    folder = tmp_path / "model-mxfp4"
    assert shapes(folder) == shapes(source)
    assert_close(
        logits(load_mxfp4(folder, torch.float32)), logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model"))
    )
    assert "quantization_config" not in read_json(tmp_path / "model" / "config.json")


def test_qat_on_part_of_what_engines_join_is_refused_on_the_meta_device(tmp_path):
    source = student_spec(save_tiny(tmp_path / "source"))

    def check(*linears):
        config = SFTConfig(student=tmp_path / "source", data=[], out="unused", qat=True, qat_linears=linears)
        adapt(model := text_model(source.config, torch.float32), config)
        check_export(model, source, config.qat)

    check("q_proj", "k_proj", "v_proj", "down_proj")
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.q_proj without k_proj and v_proj"):
        check("q_proj")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj without gate_proj"):
        check("up_proj", "layers.0.mlp.*")


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4"])
def test_adding_tokens_keeps_the_class_and_the_files(kind, tmp_path):
    source = save_tiny(tmp_path / "source", kind)
    tiny_tokenizer([*tiny_tokenizer().get_vocab(), *map(chr, range(300, 327))]).save_pretrained(source)
    (source / "preprocessor_config.json").write_text("{}")
    (source / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    folder = add_tokens(source, tmp_path / "new")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_as_published(folder)
    assert tensors(folder).keys() == tensors(source).keys()
    assert (folder / "preprocessor_config.json").exists()
    assert len(tokenizer) == model.config.text_config.vocab_size > 128
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id != 2
    assert_close(logits(model)[..., :128], logits(load_as_published(source)))
