import pytest

from posttrain.recipes import distill, grpo
from tests.recipes.support import column
from tests.rollout.fake_servers import FakeSGLang, FakeTokenVLLM, FakeVLLM
from tests.teachers.support import load


@pytest.mark.parametrize(("engine", "kind"), [("vllm", FakeVLLM), ("sglang", FakeSGLang)])
def test_servers_sample_each_step_with_the_latest_weights(config, engine, kind):
    server, sampled_with = kind(), []
    sample = server.sample
    server.sample = lambda *arguments: sampled_with.append((arguments[1], server.weights)) or sample(*arguments)
    try:
        distill(run := config(engine=engine, servers=[server.url], steps=2, max_new_tokens=5))
    finally:
        server.shutdown()
        server.server_close()
    folders = [str(run.out / "serving" / f"step-{step:06}") for step in (0, 1)]
    assert [folder for budget, folder in sampled_with if budget == 5] == [folders[0]] * 4 + [folders[1]] * 4
    assert [str(path) for path in (run.out / "serving").iterdir()] == folders[1:]
    assert load(folders[1]).num_parameters() > 0
    assert all(tokens > 0 for tokens in column(run, "tokens"))


def test_grpo_trains_on_a_servers_support_and_refuses_raw_log_probabilities(grpo_config, seen):
    exact, raw = FakeTokenVLLM(), FakeVLLM()
    options = {"engine": "vllm", "rewards": [lambda id: int(id[-1])], "steps": 1, "max_new_tokens": 4}
    try:
        grpo(run := grpo_config(servers=[exact.url], top_k=4, **options))
        with pytest.raises(ValueError, match="from before temperature"):
            grpo(grpo_config("raw", servers=[raw.url], temperature=0.7, **options))
    finally:
        for server in (exact, raw):
            server.shutdown()
            server.server_close()
    assert all("support" in sample.fields for sample in seen[0])
    assert column(run, "grad_norm")[0] > 0
