"""What rows share, and how few calls a pass takes."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from posttrain.models.attention.variant import Variant
from posttrain.models.decoding import torch_attention
from posttrain.models.decoding.attention import lay_out
from posttrain.models.decoding.decoder import Span
from posttrain.models.decoding.pages import PAGE, PagePool
from posttrain.rollout import LocalEngine, Request
from tests.engine.driving import Transcript, assert_sampled_from, mixed_requests, prompt, run
from tests.engine.test_attention import plain_attention
from tests.tiny_models import tiny_model


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names, self.keys_read, self.most_gathered = Counter(), 0, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names[name := "attention" if "scaled_dot_product" in func.__name__ else func.__name__] += 1
        if name == "attention":
            self.keys_read += args[1][..., 0].numel() // (args[1].shape[1] if not args[1].stride(1) else 1)
        if name == "index_select":
            self.most_gathered = max(self.most_gathered, result.numel())
        return result


@settings(max_examples=25)
@given(st.randoms(use_true_random=False), st.sampled_from([None, 5, 70]), st.booleans(), st.sampled_from([0.3, 2]))
def test_attention_over_any_forks_and_drops(rng, window, capped, copy_below):
    variant = Variant(0.3, window, *(2.0, torch.randn(4)) * capped)
    pool, rows, states = PagePool([(2, 8)] * 2, torch.float32, torch.device("cpu")), {}, torch.randn(30_000, 8, 8)
    unused = iter(range(len(states)))
    for step in range(5):
        for name in ((step, index) for index in range(rng.choice([1, 3, 10]))):
            rows[name], source = [], rng.choice([name, *rows])
            if rows[source]:
                rows[name] = rows[source][: rng.choice([len(rows[source]), rng.randint(1, len(rows[source]))])]
                pool.fork(source, name, len(rows[name]))
        for name in rng.sample(list(rows), len(rows) // 4):
            pool.drop(name)
            del rows[name]
        spans = []
        for name in rng.sample(list(rows), rng.randint(1, len(rows))):
            start = len(rows[name])
            rows[name] += [next(unused) for _ in range(rng.choice([1, 1, 1, 3, 9] if start else [1, 20, 64, 140]))]
            spans.append(Span(name, rows[name], start, len(rows[name])))
            pool.extend(name, len(rows[name]))
        batch, last = lay_out(pool, spans)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch_attention, "_COPY_BELOW", copy_below)
            output = batch.attend(0, *states[batch.token_ids].split([4, 2, 2], 1), variant)
        for span, end in zip(spans, (last + 1).tolist(), strict=True):
            expected = plain_attention(*states[span.tokens].split([4, 2, 2], 1), variant)[span.start :]
            torch.testing.assert_close(output[end - len(expected) : end].double(), expected, atol=1e-5, rtol=0)
        assert pool.used == len({page for table in pool.tables.values() for page in table})


def test_tasks_forked_from_a_long_prefix_hold_it_and_read_it_once():
    model, prefix = tiny_model("llama", max_position_embeddings=4096), prompt(2000)
    requests = [
        Request(str(task), [*prefix, task, *prompt(extra)], 4) for task, extra in enumerate([0, 0, 0, 1, 3, 12])
    ]
    engine = LocalEngine(model)
    transcript = Transcript().submit(engine, requests).step(engine, 4)
    once = 2 * 2 * (2000 + 6 * PAGE)  # layers, key heads, and the prefix with a page for each task
    for readings in (2, 1):  # at first, tasks with several new tokens take a call of their own
        with Calls() as calls:
            transcript.step(engine)
        assert calls.keys_read <= readings * once
        assert engine._decoder.pool.used == 2000 // PAGE + 6
    assert calls.most_gathered < 2000
    assert_sampled_from(model, requests, transcript.finish(engine))
    assert (engine.statistics.passes, engine.statistics.computed_tokens) == (8, 2000 + 22 + 6 * 3)


def test_groups_of_equal_prompts_are_prefilled_once_in_one_call_a_layer():
    model, lengths = tiny_model("llama"), [3, 20, 25, 31, 40]
    requests = [Request(f"{length}/{n}", prompt(length), 2) for n in range(4) for length in lengths]
    engine = LocalEngine(model)
    with Calls() as calls:
        transcript = Transcript().submit(engine, requests).step(engine)
    assert (engine.statistics.computed_tokens, engine.statistics.sampled_tokens) == (sum(lengths), 20)
    assert calls.names["attention"] == 2
    assert_sampled_from(model, requests, transcript.finish(engine))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "mixtral", "granitemoe"])
def test_fast_modules_serve_unless_a_hook_would_be_missed(architecture):
    model, requests = tiny_model(architecture), mixed_requests()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    engine = LocalEngine(model)
    with Calls() as calls:
        transcript = run(engine, requests)
    assert calls.names["rms_norm"] and not calls.names["rsqrt"]
    assert_sampled_from(model, requests, transcript)
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, output: -output)
    assert_sampled_from(model, requests, run(engine, requests))
