#!/usr/bin/env bash
# Puts what test_export_vllm.py and test_real_servers.py need into a folder, with no CUDA package.
# Usage: install_vllm.sh PYTHON FOLDER
set -euo pipefail

install=("$1" -m pip install --quiet --no-compile --target "$2")
"${install[@]}" blake3 cachetools cbor2 cloudpickle einops fastapi ijson lark llguidance meteorjson mistral_common \
    msgspec openai oss-harmony partial-json-parser prometheus_client py-cpuinfo pybase64 python-json-logger pyzmq \
    sentencepiece setproctitle tiktoken uvloop \
    orjson prometheus-fastapi-instrumentator python-multipart soundfile uvicorn watchfiles xxhash
"${install[@]}" --no-deps apache-tvm-ffi==0.1.11 sglang==1.0.1 torchvision==0.28.0 vllm==0.36.0 xgrammar==0.2.9
