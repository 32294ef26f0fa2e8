import json

import pytest
import torch

from posttrain.memory import GIB
from posttrain.teachers import TeacherConfig, TeacherPool
from tests.saved_models import tiny_tokenizer
from tests.teachers.support import STREAMED, Student, assert_same_logits, load, make_samples

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KINDS = {
    "plain": {"target_modules": ["q_proj", "down_proj"], "lora_dropout": 0.5, "rank_pattern": {"q_proj": 2}},
    "dora": {"target_modules": ["v_proj"], "use_dora": True, "use_rslora": True},
    "head": {"target_modules": ["lm_head", "embed_tokens"]},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm", "embed_tokens"]},
}


def save_adapter(folder, base, **options):
    model = peft.get_peft_model(load(base), peft.LoraConfig(r=4, **options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("config", [{}, STREAMED], ids=["resident", "streamed"])
def test_adapters_over_one_base(folders, tmp_path, config):
    models = {name: save_adapter(tmp_path / name, folders["a"], **options) for name, options in KINDS.items()}
    sources = {name: tmp_path / name for name in KINDS} | {"base": folders["a"]}
    models["base"] = load(folders["a"])
    samples = make_samples([dict.fromkeys(sources, 0.2)] * 3)
    pool = TeacherPool(sources, TeacherConfig(**config), device="cpu", tokenizer=tiny_tokenizer())
    pool.score(samples)
    for name, model in models.items():
        assert_same_logits(pool, name, model, samples)
    student = Student(samples)
    assert student.train(pool, pool.micro_batches(samples, 30))[0] == pytest.approx(
        student.train_plainly(models, samples)[0], rel=1e-5
    )


def test_adapters_that_replace_tensors_of_a_16_bit_base(folders, tmp_path):
    models = {name: save_adapter(tmp_path / name, folders["a"], **KINDS[name]) for name in ("head", "saved")}
    samples = make_samples([{}])
    pool = TeacherPool({name: tmp_path / name for name in models}, device="cpu", dtype=torch.bfloat16)
    pool.score(samples)
    for name, model in models.items():
        assert pool.head(name).weight.dtype == pool.hidden_states(name, samples[0]).dtype == torch.bfloat16
        assert_same_logits(pool, name, model, samples, tolerance=0.05)


def test_only_the_adapters_are_swapped(folders, tmp_path):
    names = [f"t{index}" for index in range(12)]
    for name in names:
        save_adapter(tmp_path / name, folders["a"], target_modules="all-linear", rank_pattern={".*": 16})
    base = (folders["a"] / "model.safetensors").stat().st_size
    adapter = (tmp_path / "t0" / "adapter_model.safetensors").stat().st_size
    pool = TeacherPool({name: tmp_path / name for name in names}, TeacherConfig(memory_gb=3 * base / GIB), device="cpu")
    pool.score(make_samples(names))
    assert 0 < pool.counters.part_loads <= len(names)
    assert pool.counters.bytes_read <= pool.counters.part_loads * adapter


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_modules": ["q_proj", "k_proj"]}, "lacks tensors"),
        ({"init_lora_weights": "pissa"}, "changed the base"),
        ({"base_model_name_or_path": "./gone"}, "no such folder"),
    ],
)
def test_an_adapter_that_would_give_a_wrong_target_is_refused(folders, tmp_path, change, message):
    save_adapter(tmp_path, folders["a"], target_modules=["q_proj"])
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        TeacherPool({"t": tmp_path}, device="cpu")
