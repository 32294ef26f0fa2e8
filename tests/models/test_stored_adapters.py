"""Adapters that peft saved, as teachers and as students, against the models that they were saved from."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM

from posttrain.models.loading.model import load_model, read_untrained
from posttrain.models.loading.spec import student_spec
from posttrain.recipes import SFTConfig, sft
from posttrain.teachers import TeacherConfig, TeacherPool
from tests.saved_models import load_as_published, save_tiny
from tests.teachers.support import STREAMED, assert_same_logits, make_samples, plain_logits

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED, Q = {"tie_word_embeddings": True}, {"target_modules": ["q_proj"]}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
WHOLE = {"modules_to_save": ["embed_tokens", "lm_head"]}
# The base and its options, the rows that its embedding is resized to, and the adapter's options.
KINDS = {
    "dora": ("llama", {}, None, {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}),
    "conv1d": ("gpt2", {}, None, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "on one of two tied": ("llama", TIED, None, {"target_modules": ["lm_head"], "modules_to_save": ["norm"]}),
    "experts": ("qwen3_moe", {}, None, {"target_modules": "all-linear"}),
    "transposed experts": ("gpt_oss", {}, None, Q | EXPERTS),
    "trained tokens": ("llama", TIED, None, Q | {"trainable_token_indices": [5, 127]}),
    "added trained tokens": ("llama", {}, 130, Q | {"trainable_token_indices": [128, 129]}),
    "added, tied trained tokens": ("llama", TIED, 130, Q | {"trainable_token_indices": [128, 129]}),
    "biases": ("qwen2", {}, None, Q | {"bias": "all"}),
    "added, saved whole": ("llama", {}, 130, Q | WHOLE),
    "added, tied and saved whole": ("llama", TIED, 130, Q | WHOLE | {"ensure_weight_tying": True}),
    "added, tied and adapted": ("llama", TIED, 130, {"target_modules": ["embed_tokens"]}),
    "padding cut off": ("llama", TIED, 110, Q),
    "wrapper": ("qwen3_vl", {}, None, {"target_modules": "all-linear"}),
    "wrapper with a text class": ("qwen3_5", {}, 130, {"target_modules": r".*language_model.*\.(up|q)_proj"} | WHOLE),
    "wrapper with experts": ("qwen3_5_moe", {}, None, Q | EXPERTS | {"rank_pattern": {"q_proj": 2}}),
    "wrapper with patterns": ("qwen3_5_moe", {}, None, Q | EXPERTS | {"alpha_pattern": {".*language_model.*_proj": 1}}),
}


def save_adapter(folder, model, save_options=None, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder, **save_options or {})
    return model


def assert_teaches_and_studies_as(folder, expected):
    samples = make_samples([{}] * 2)
    samples[0].token_ids[4] = expected.config.get_text_config().vocab_size - 1
    pool = TeacherPool({"t": folder}, TeacherConfig(**STREAMED), device="cpu")
    pool.score(samples)
    assert_same_logits(pool, "t", expected, samples)
    student = load_model(student_spec(folder), torch.float32, torch.device("cpu"))
    assert not any("lora_" in name for name in student.state_dict())
    torch.testing.assert_close(plain_logits(student, samples[0]), plain_logits(expected, samples[0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_the_model_that_it_was_saved_from(kind, tmp_path):
    architecture, base_options, rows, options = KINDS[kind]
    base = load_as_published(save_tiny(tmp_path / "base", architecture, **base_options))
    saving = {}
    if rows is not None:
        base.resize_token_embeddings(rows, mean_resizing=False)
        saving = {"save_embedding_layers": True}
    assert_teaches_and_studies_as(tmp_path / "adapter", save_adapter(tmp_path / "adapter", base, saving, **options))


@pytest.mark.parametrize(
    "kind", ["experts", "added, saved whole", "wrapper", "wrapper with experts", "conv1d", "biases"]
)
def test_lora_on_top_of_an_adapter_gives_one_adapter_for_their_base(kind, tmp_path):
    architecture, _, rows, options = KINDS[kind]
    base = load_as_published(save_tiny(tmp_path / "base", architecture))
    base.resize_token_embeddings(rows, mean_resizing=False)
    save_adapter(tmp_path / "first", deepcopy(base), **options)
    data = [{"prompt": "Low tide", "completion": " at six"}]
    saved = sft(SFTConfig(student=tmp_path / "first", data=data, out=tmp_path / "run", steps=1, lora_rank=3, lr=1e-2))
    adapter, (sample,) = tmp_path / "run" / "adapter", make_samples([{}])
    assert student_spec(adapter).weights.source == str(tmp_path / "base")
    stacked = peft.PeftModel.from_pretrained(base, adapter)
    expected = plain_logits(load_as_published(saved), sample)
    torch.testing.assert_close(plain_logits(stacked, sample), expected, atol=1e-4, rtol=0)


def test_an_adapter_of_a_wrappers_text_class(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", "qwen3_5"))
    assert_teaches_and_studies_as(tmp_path / "adapter", save_adapter(tmp_path / "adapter", base, **Q))


def test_added_tokens_need_their_rows(tmp_path):
    for name, options in {"tied": TIED, "untied": {}}.items():
        base = load_as_published(save_tiny(tmp_path / f"{name}-base", **options))
        base.resize_token_embeddings(130, mean_resizing=False)
        saving = {"save_embedding_layers": False}
        model = save_adapter(tmp_path / name, base, saving, **Q, trainable_token_indices=[128, 129])
        if options:
            assert_teaches_and_studies_as(tmp_path / name, model)
        else:
            with pytest.raises(ValueError, match="2 added tokens, but lacks their rows"):
                TeacherPool({"t": tmp_path / name}, device="cpu")


def test_what_an_adapter_did_to_a_tower_is_kept(tmp_path):
    base = load_as_published(save_tiny(tmp_path / "base", "mistral3"))
    merged = save_adapter(tmp_path / "adapter", base, target_modules="all-linear").merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    expected = student_spec(tmp_path / "merged").weights
    keys = [key for key in expected.tensors if "language_model" not in key]
    found = read_untrained(student_spec(tmp_path / "adapter"), keys)
    assert any("vision_tower" in key for key in keys)
    torch.testing.assert_close(found, expected.load(keys))
