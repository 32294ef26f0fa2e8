"""Against a real llama-server, on a tiny model whose tokens are bytes, so that many end inside a character."""

import contextlib
import socket
import subprocess
import time
import urllib.request
from itertools import islice

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from posttrain.rollout import LlamaCppEngine, Request, RolloutClient, ServerError
from tests.programs import require_program
from tests.tiny_models import tiny_model

PIECES = ["<unk>", "<s>", "</s>", "▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
END, FIRST_BYTE = 2, 5
TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def write_gguf(model, path):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(PIECES)
    writer.add_token_scores([0.0] * len(PIECES))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.NORMAL] * 2, *[kinds.BYTE] * 256])
    for name, tensor in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, transformers halves
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(tensor.shape)
        for ours, theirs in TENSOR_NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def model():
    require_program("llama-server")
    torch.manual_seed(0)
    model = tiny_model("llama", vocab_size=len(PIECES))
    model.lm_head.weight.data[END] *= 3
    return model


@pytest.fixture(scope="module")
def start_server(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "tiny.gguf"
    write_gguf(model, path)
    started = []

    def start():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = f"--host 127.0.0.1 --port {port} --offline --no-ui -t 1 -c 512 -np 2 -fa off -ctk f32 -ctv f32"
        # Defaults that would change the distribution, were the engine to leave them alone.
        options += " --top-k 3 --min-p 0.3 --repeat-penalty 1.5"
        with path.with_name(f"{port}.log").open("w") as log:
            process = subprocess.Popen(["llama-server", "-m", path, *options.split()], stdout=log, stderr=log)
        started.append(process)
        process.url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            with (
                contextlib.suppress(OSError),
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(process.url + "/health"),
            ):
                return process
            time.sleep(0.05)
        pytest.fail(path.with_name(f"{port}.log").read_text()[-2000:])

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server(start_server):
    return start_server()


def assert_matches_the_model(model, rollout):
    request = rollout.request
    with torch.no_grad():
        logits = model(torch.tensor([[*request.prompt_ids, *rollout.token_ids]])).logits[0]
    logits = logits[len(request.prompt_ids) - 1 : -1]
    if request.temperature:
        warpers = TemperatureLogitsWarper(request.temperature), TopKLogitsWarper(request.top_k or len(PIECES))
        for warper in (*warpers, TopPLogitsWarper(request.top_p)):
            logits = warper(None, logits)
    else:
        assert rollout.token_ids == logits.argmax(1).tolist()
    expected = logits.log_softmax(1)[range(len(logits)), rollout.token_ids]
    torch.testing.assert_close(torch.tensor(rollout.logprobs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0}, {"temperature": 0.7}, {"top_k": 9}, {"temperature": 1.3, "top_p": 0.6}]
)
def test_every_token_arrives_with_the_log_probability_it_was_sampled_at(model, server, tmp_path, settings):
    requests = [Request(f"r{i}", [1, 10 + i], 40, **settings) for i in range(3)]
    with RolloutClient(LlamaCppEngine(server.url, max_in_flight=2, retries=0), tmp_path) as client:
        rollouts = client.generate(requests)
    assert any(token >= FIRST_BYTE + 0xC2 for rollout in rollouts for token in rollout.token_ids)
    for rollout in rollouts:
        assert (len(rollout.token_ids), rollout.finish_reason) == (40, "length")
        assert_matches_the_model(model, rollout)


def test_the_end_token_stops_a_request_only_if_it_is_a_stop_id(server, tmp_path):
    with RolloutClient(LlamaCppEngine(server.url, max_in_flight=2, retries=0), tmp_path) as client:
        free = client.generate(Request(f"free{i}", [1], 48, seed=i) for i in range(3))
        stopped = client.generate(Request(f"stopped{i}", [1], 48, seed=i, stop_ids=[END]) for i in range(3))
        with pytest.raises(ValueError, match="context of 256"):
            client.generate([Request("long", [1] * 250, 7)])
        assert len(client.generate([Request("full", [1] * 250, 6)])[0].token_ids) == 6
    assert any(END in rollout.token_ids[:-1] for rollout in free)
    for whole, cut in zip(free, stopped, strict=True):
        assert len(whole.token_ids) == 48
        assert cut.token_ids == whole.token_ids[: [*whole.token_ids, END].index(END) + 1]


def test_requests_outlive_a_server_that_is_killed_in_mid_stream(model, server, start_server, tmp_path):
    # With few candidates, rounding in another batch is all but sure to leave each draw the same.
    requests = [Request(f"r{i}", [1, 20 + i], 160, top_k=8) for i in range(2)]
    with RolloutClient(LlamaCppEngine(server.url, retries=0), tmp_path / "unbroken") as client:
        expected = [rollout.token_ids for rollout in client.generate(requests)]

    first, second = start_server(), start_server()
    with RolloutClient(LlamaCppEngine(first.url, retries=1, backoff=0.01), tmp_path / "broken") as client:
        stream = client.stream(requests)
        seen = [next(stream)]
        first.kill()
        with pytest.raises(ServerError, match="gave up"):
            seen.extend(stream)
    with RolloutClient(LlamaCppEngine([second.url, server.url]), tmp_path / "broken") as client:
        stream = client.stream(requests)
        seen.extend(islice(stream, 1))
        second.kill()
        seen.extend(stream)
        rollouts = client.generate(requests)

    assert [[event.token_id for event in seen if event.request_id == each.id] for each in requests] == expected
    for rollout in rollouts:
        assert_matches_the_model(model, rollout)
