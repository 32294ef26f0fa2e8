"""Real models for tests."""

import os
from functools import cache

import pytest
from huggingface_hub import snapshot_download

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = "HuggingFaceTB/SmolLM2-135M"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"


@cache
def download(name):
    """The model's folder. Where it cannot be had, the test skips; in CI it fails."""
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"])
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {name}: {error}")
