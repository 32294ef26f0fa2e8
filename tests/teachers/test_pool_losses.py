from functools import partial

import pytest
import torch

from posttrain.losses import PolicyGradient, fused_divergence, fused_jsd
from posttrain.teachers import TeacherConfig, TeacherPool
from tests.losses.oracle import plain_jsd, relative_error
from tests.teachers.support import VOCAB, Student, load, make_samples, plain_logits

JSD = partial(plain_jsd, beta=0.3)


@pytest.mark.parametrize(("loss", "options"), [(fused_jsd, {"beta": 0.3}), (fused_divergence, {"fn": JSD})])
def test_any_loss_and_a_policy_gradient_with_heads_in_rounds(folders, loss, options):
    samples = make_samples([{"a": 0.5, "b": 2.0}, "c", {"b": 1.0, "d": 0.3}])
    student = Student(samples)
    hidden, weight = torch.cat(list(student.hidden.values())), student.head.weight
    ids, advantages = torch.randint(VOCAB, (len(hidden),)), torch.randn(len(hidden))

    logits = hidden.double() @ weight.double().T
    exact = -(advantages * logits.log_softmax(1).gather(1, ids[:, None])[:, 0]).sum()
    for sample, own in zip(samples, logits.split([sample.trained_tokens for sample in samples]), strict=True):
        for name, share in sample.teachers.items():
            exact += share * JSD(own, plain_logits(load(folders[name]), sample)[:, :VOCAB].double()).sum()

    with TeacherPool(folders, TeacherConfig(resident_heads=1), device="cpu", vocab_size=VOCAB) as pool:
        pool.score(samples)
        out = pool.loss(loss, hidden, student.head, samples, policy_gradient=PolicyGradient(ids, advantages), **options)
        assert pool.counters.most_heads_held == 1
    gradients = (torch.autograd.grad(total, [hidden, weight]) for total in (out.loss * len(hidden), exact))
    for grad, exact_grad in zip(*gradients, strict=True):
        assert relative_error(grad, exact_grad) < 1e-5
