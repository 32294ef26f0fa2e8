"""How a model is named: the hub's spellings, and the files that lie beside its weights."""

import json

import fsspec
import huggingface_hub
import pytest

from posttrain.models.loading.spec import ModelSpec
from tests import hub
from tests.saved_models import TOKENS, save_tiny, tiny_tokenizer

COMMITS = {"main": "a" * 40, "v2": "b" * 40, "refs/pr/3": "c" * 40, "team/next": "d" * 40}


@pytest.fixture
def cached_hub(tmp_path, monkeypatch):
    """An offline hub. Each revision of org/model has its own width, and a deeper model with another end in a folder."""
    repository = tmp_path / "hub" / "models--org--model"
    for width, (revision, commit) in enumerate(COMMITS.items(), 1):
        (reference := repository / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit)
        root = save_tiny(repository / "snapshots" / commit, hidden_size=16 * width)
        tokenizer = tiny_tokenizer(eos="<s>")
        save_tiny(root / "runs" / "last", hidden_size=16 * width, num_hidden_layers=3, tokenizer=tokenizer)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.filterwarnings("ignore:only the cached files")
def test_a_revision_and_a_subfolder(cached_hub, tmp_path):
    for source, width, layers in [
        ("org/model", 16, 2),
        ("org/model@v2", 32, 2),
        (f"org/model@{COMMITS['v2']}", 32, 2),
        ("org/model/runs/last", 16, 3),
        ("org/model@refs/pr/3/runs/last/", 48, 3),
        ("org/model@team%2Fnext", 64, 2),
    ]:
        model = ModelSpec(source)
        assert (model.config.hidden_size, model.config.num_hidden_layers) == (width, layers)
        assert model.weights.tensors[f"model.layers.{layers - 1}.input_layernorm.weight"].shape == (width,)
        assert model.load_tokenizer().eos_token == ("<s>" if layers == 3 else "<end>")
        assert "tokenizer.json" in model.weights.file_names()
    for source in ("org/model@v3", "org/model/runs/first", "org/model/runs@v2"):
        with pytest.raises(ValueError, match=f"cannot load a model from {source}"):
            ModelSpec(source)

    adapter = save_tiny(tmp_path / "adapter")
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": "org/model", "revision": "team/next"})
    )
    assert ModelSpec(adapter).config.hidden_size == 64


@pytest.mark.download
def test_the_files_of_a_model_on_the_hub():
    hub.download(hub.INSTRUCT)
    checkpoint = ModelSpec(f"{hub.INSTRUCT}@main").weights
    assert {"merges.txt", "model.safetensors"} <= set(checkpoint.file_names())
    assert checkpoint.read_text("merges.txt").startswith("#version")
    assert checkpoint.read_text("encoding/none.py") is None


def test_the_files_of_a_model_at_a_url(tmp_path):
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    folder = save_tiny(tmp_path, tokenizer=tiny_tokenizer(TOKENS, templates))
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(f"{folder}/", url, recursive=True)
    model = ModelSpec(url)
    assert model.load_tokenizer().chat_template == templates
    assert model.weights.file_names() == ModelSpec(folder).weights.file_names()
    assert "additional_chat_templates/tool_use.jinja" in model.weights.file_names()


def test_a_template_that_only_the_processor_has(tmp_path):
    save_tiny(tmp_path, tokenizer=tiny_tokenizer(template=None))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert ModelSpec(tmp_path).load_tokenizer().chat_template == "{{ messages }}"
