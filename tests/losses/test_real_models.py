from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from posttrain.backend import use_triton
from posttrain.losses import Head, Target, fused_jsd, fused_kl
from tests import hub
from tests.losses import token_oracle
from tests.losses.oracle import Problem, assert_gradients_accurate

pytestmark = pytest.mark.download

TEXT = "The river froze in January, so the ferry stopped. To find 17 * 23, add 340 and 51. def area(r): return pi * r"


@cache
def states_and_head(name):
    model = AutoModelForCausalLM.from_pretrained(hub.download(name), dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(hub.download(name))(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return model.model(ids).last_hidden_state[0, -24:], model.lm_head.weight.detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("near", [False, True], ids=["base against instruct", "near the teacher"])
@pytest.mark.parametrize("loss", ["kl", "jsd"])
def test_real_hidden_states(device, dtype, near, loss):
    if loss == "jsd" and use_triton(device) and device.type == "cpu":
        pytest.skip("too slow in the interpreter")
    (hidden, weight), (teacher_hidden, teacher_weight) = states_and_head(hub.BASE), states_and_head(hub.INSTRUCT)
    if near:
        hidden, weight = teacher_hidden + 0.015 * torch.randn_like(teacher_hidden), teacher_weight
    hidden, weight, teacher_hidden, teacher_weight = (
        each.to(device, dtype) for each in (hidden, weight, teacher_hidden, teacher_weight)
    )
    problem = Problem(hidden, Head(weight), [Target(teacher_hidden, Head(teacher_weight))])
    exact = problem.plain()
    assert 2e-4 < exact.loss < 3e-3 if near else exact.loss > 0.05
    if loss == "jsd":
        problem.options["beta"] = 0.5
        exact = problem.plain()
    answer = problem.fused(fused_jsd if loss == "jsd" else fused_kl, loss_scale=1024.0)
    torch.testing.assert_close(answer.loss.double(), exact.loss, rtol=1e-4, atol=1e-6)
    assert_gradients_accurate(problem, answer, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("top_k", [None, 50])
def test_grpo_on_real_hidden_states(hardware, dtype, top_k):
    hidden, weight = (each.to(hardware, dtype) for each in states_and_head(hub.INSTRUCT))
    logits, likeliest = (hidden.float() @ weight.float().T).topk(50)
    ids = likeliest.gather(1, torch.multinomial(logits.softmax(1), 1))[:, 0]
    problem = token_oracle.CrossEntropy(hidden, Head(weight), ids, {"support": top_k and likeliest.int()})
    token_oracle.assert_accurate(token_oracle.as_grpo(problem, [10, 14], [1.0, -1.0], beta=0.04))
