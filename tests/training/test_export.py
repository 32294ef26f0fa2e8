"""What a run saves, held against transformers' and peft's own loaders."""

import json
import os
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from posttrain.models.description import describe_student
from posttrain.recipes import SFTConfig, add_tokens
from posttrain.training.export import check_export, export, export_names
from posttrain.training.student import Student
from posttrain.training.world import World
from tests.saved_models import save_tiny, tiny_tokenizer

ALONE = World(0, 1, torch.device("cpu"))
TOKENS = torch.arange(5, 25)[None]
FULL = os.getenv("POSTTRAIN_FULL_SWEEPS") == "1"


def save_wrapper(folder, kind, **settings):
    """A multimodal model, saved as its own class."""
    small = {"hidden_size": 32, "intermediate_size": 32}
    tower = small | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    qwen_tower = small | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
    dense = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    dense |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15, "pad_token_id": None}
    routed = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    hybrid = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "head_dim": 32}
    hybrid |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    text, vision = {
        "qwen3_5": (dense | hybrid, qwen_tower),
        "qwen3_5_moe": (dense | hybrid | routed | {"shared_expert_intermediate_size": 32}, qwen_tower),
        "qwen3_vl_moe": (
            dense | routed | {"moe_intermediate_size": 96},
            qwen_tower | {"deepstack_visual_indexes": [0]},
        ),
        "gemma3": (dense, tower),
        "mistral3": (dense | {"model_type": "mistral"}, tower | {"model_type": "pixtral", "head_dim": 16}),
        "llama4": (dense | {"num_local_experts": 2, "intermediate_size_mlp": 64}, tower),
    }[kind]
    text = text | {key: value for key, value in settings.items() if key == "tie_word_embeddings"}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, **settings)
    transformers.AutoModelForMultimodalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def save_source(folder, kind, **settings):
    return (save_tiny if is_text_only(kind) else save_wrapper)(folder, kind, **settings)


def is_text_only(kind):
    return kind not in ("qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "gemma3", "mistral3", "llama4")


def changed_student(source, world=ALONE, **settings):
    """A student whose trained weights have all moved, with what `export` needs beside it."""
    config = SFTConfig(student=source, data=[], out="unused", **settings)
    description = describe_student(source)
    student = Student(description, config, world)
    with torch.no_grad():
        for parameter in student.trained_parameters().values():
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            local.add_(torch.randn_like(local), alpha=0.05)
    inputs = SimpleNamespace(student=description, tokenizer=description.load_tokenizer(), end_ids=[2])
    return student, inputs, config


def saved(source, out, **settings):
    """Saves all that a run would, and returns the student's logits."""
    student, inputs, config = changed_student(source, **settings)
    check_export(student.model, inputs, config)
    for name in export_names(config):
        (out / name).mkdir(parents=True)
        export(name, out / name, student, inputs, config, ALONE)
    return logits(student.model)


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits


def read_json(path):
    return json.loads(path.read_text())


def load_as_source(folder, source, **options):
    kind = getattr(transformers, read_json(source / "config.json")["architectures"][0])
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def tensors(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def shapes(folder):
    return {key: tensor.shape for key, tensor in tensors(folder).items()}


def rewrite(folder, change):
    save_file(change(tensors(folder)), folder / "model.safetensors", {"format": "pt"})


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


KINDS = ["qwen3_5_moe", "gemma3", "mixtral", "gpt2"]
if FULL:
    KINDS += ["qwen3_5", "qwen3_vl_moe", "mistral3", "llama4", "gpt_oss", "deepseek_v3", "deepseek_v4", "granitemoe"]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_the_model_is_the_source_with_the_trained_weights(kind, lora_rank, tmp_path):
    source = save_source(tmp_path / "source", kind)
    rewrite(source, lambda stored: stored | {"mtp.fc.weight": torch.randn(8, 8), "mtp.map": torch.arange(3)})
    expected, folder = saved(source, tmp_path, lora_rank=lora_rank), tmp_path / "model"
    assert shapes(folder) == shapes(source)
    assert read_json(folder / "config.json") == read_json(source / "config.json")
    before, after = tensors(source), tensors(folder)
    untrained = [key for key in before if any(part in key for part in ("mtp.", "visual", "vision", "projector"))]
    assert all(torch.equal(before[key], after[key]) for key in untrained)
    assert_close(logits(load_as_source(folder, source)), expected)
    base = load_as_source(source, source)
    assert (logits(base) - expected).abs().max() > 0.01
    if lora_rank:
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert_close(logits(adapted), expected)
        assert sum(".lora_" in name for name in adapted.state_dict()) == len(tensors(tmp_path / "adapter"))


@pytest.mark.parametrize("kind", ["qwen3_5", *["llama4"] * FULL])
def test_an_adapter_on_a_wrapper_finds_its_class_and_can_be_trained_further(kind, tmp_path):
    source = save_wrapper(tmp_path / "source", kind)
    expected = saved(source, tmp_path / "first", lora_rank=2, lora_targets=["q_proj", "lm_head"])
    adapter = tmp_path / "first" / "adapter"
    assert_close(logits(peft.AutoPeftModel.from_pretrained(adapter)), expected)
    expected = saved(adapter, tmp_path, lora_rank=2)
    assert shapes(tmp_path / "model") == shapes(source)
    assert not (tmp_path / "model" / "adapter_config.json").exists()
    assert_close(logits(load_as_source(tmp_path / "model", source)), expected)
    assert read_json(tmp_path / "adapter" / "adapter_config.json")["base_model_name_or_path"] == str(adapter)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("gpt2", lambda key, tensor: (key.removeprefix("transformer."), tensor)),
        ("qwen3_vl_moe", lambda key, tensor: (key, tensor.mT.contiguous() if ".experts." in key else tensor)),
        ("granitemoe", lambda key, tensor: (key.replace("model.embed_tokens", "lm_head"), tensor)),
    ],
)
def test_other_spellings_that_transformers_loads_are_kept(kind, change, tmp_path):
    source = save_source(tmp_path / "source", kind)
    rewrite(source, lambda stored: dict(change(*item) for item in stored.items()))
    expected = saved(source, tmp_path)
    assert shapes(tmp_path / "model") == shapes(source)
    assert_close(logits(load_as_source(tmp_path / "model", source)), expected)


def test_more_than_ten_experts_keep_their_order(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_moe", num_experts=12)
    expected = saved(source, tmp_path)
    assert_close(logits(load_as_source(tmp_path / "model", source)), expected)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", ["lm_head"]), ("gemma3", ["embed_tokens"]), ("qwen3_5", ["embed_tokens", "lm_head"])],
)
def test_merging_into_tied_weights_unties_them(kind, targets, tmp_path):
    source = save_source(tmp_path / "source", kind, tie_word_embeddings=True)
    expected = saved(source, tmp_path, lora_rank=2, lora_targets=["q_proj", *targets])
    merged = load_as_source(tmp_path / "model", source)
    assert not merged.config.tie_word_embeddings and not merged.config.get_text_config().tie_word_embeddings
    assert_close(logits(merged), expected)
    assert_close(logits(peft.PeftModel.from_pretrained(load_as_source(source, source), tmp_path / "adapter")), expected)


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
    source = save_wrapper(tmp_path / "source", "qwen3_5")
    rewrite(source, lambda stored: {key: tensor if "A_log" in key else tensor.half() for key, tensor in stored.items()})
    (source / "config.json").write_text(json.dumps(read_json(source / "config.json") | {"torch_dtype": "float16"}))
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
    (source / "config.json").write_text(json.dumps(read_json(source / "config.json") | declared))
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    expected, folder = saved(source, tmp_path), tmp_path / "model"
    assert shapes(folder) == dense
    assert torch.equal(tensors(folder)["mtp.fc.weight"], torch.ones(8, 8))
    assert "quant" not in (folder / "config.json").read_text()
    assert not (folder / "hf_quant_config.json").exists()
    assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), expected)


def test_adding_tokens_keeps_the_class_and_the_files(tmp_path):
    source = save_wrapper(tmp_path / "source", "qwen3_5")
    tiny_tokenizer([*tiny_tokenizer().get_vocab(), *map(chr, range(300, 327))]).save_pretrained(source)
    (source / "preprocessor_config.json").write_text("{}")
    (source / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    folder = add_tokens(source, tmp_path / "new")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_as_source(folder, source)
    assert tensors(folder).keys() == tensors(source).keys()
    assert (folder / "preprocessor_config.json").exists()
    assert len(tokenizer) == model.config.text_config.vocab_size > 128
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id != 2
    assert_close(logits(model)[..., :128], logits(load_as_source(source, source)))
