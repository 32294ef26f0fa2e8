"""The KL by its textbook formula, and random problems for it. The benchmarks use these too."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from posttrain.cpu import matmul as cpu_matmul
from posttrain.losses import Head, Target, fused_kl


class Answer(NamedTuple):
    loss: torch.Tensor
    per_token: torch.Tensor
    entropy: torch.Tensor
    grads: list  # of hidden, weight and, if there is one, bias


@dataclass
class Problem:
    hidden: torch.Tensor
    head: Head
    targets: list
    options: dict = field(default_factory=dict)

    def leaves(self, dtype=None):
        """Fresh copies of the student's tensors that collect gradients."""
        tensors = [self.hidden, self.head.weight] + ([] if self.head.bias is None else [self.head.bias])
        leaves = [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in tensors]
        return leaves, replace(self.head, weight=leaves[1], bias=leaves[2] if len(leaves) > 2 else None)

    def fused(self, function=fused_kl, loss_scale=1.0, **options):
        leaves, head = self.leaves()
        out = function(leaves[0], head, self.targets, **self.options, **options)
        grads = torch.autograd.grad(out.loss * loss_scale, leaves)
        if loss_scale != 1:
            grads = [grad.float() / loss_scale for grad in grads]
        return Answer(out.loss.detach(), out.per_token, out.entropy, list(grads))

    def plain(self, dtype=torch.float64, rows=256):
        leaves, head = self.leaves(dtype)
        count = len(self.hidden)
        options = dict(self.options)
        token_weight = options.pop("token_weight", self.hidden.new_full((count,), 1 / count, dtype=dtype))
        targets = [Target(t.hidden, replace(t.head, weight=t.head.weight.to(dtype)), t.weight) for t in self.targets]
        per_token, entropy = [], []
        for part in torch.arange(count, device=self.hidden.device).split(rows):
            some = [
                Target(t.hidden[part], t.head, t.weight[part] if torch.is_tensor(t.weight) else t.weight)
                for t in targets
            ]
            kl, log_p = plain_kl(leaves[0][part], head, some, dtype, **options)
            (kl * token_weight[part]).sum().backward()
            per_token.append(kl.detach())
            entropy.append(torch.special.entr(log_p.detach().exp()).sum(1))
        per_token = torch.cat(per_token)
        return Answer((per_token * token_weight).sum(), per_token, torch.cat(entropy), [leaf.grad for leaf in leaves])


def plain_logits(hidden, head, dtype, temperature=1.0, vocab_size=None):
    logits = hidden.to(dtype) @ head.weight.to(dtype).T
    if head.bias is not None:
        logits = logits + head.bias.to(dtype)
    logits = logits * head.scale
    if head.softcap is not None:
        logits = torch.tanh(logits / head.softcap) * head.softcap
    return logits[:, :vocab_size] / temperature


def plain_kl(hidden, head, targets, dtype, direction="reverse", temperature=1.0, vocab_size=None, beta=None):
    """Each token's weighted KL, or with `beta` its JSD, and the student's log-probabilities."""
    log_p = plain_logits(hidden, head, dtype, temperature, vocab_size).log_softmax(1)
    total = 0
    for target in targets:
        log_q = plain_logits(target.hidden, target.head, dtype, temperature, vocab_size).log_softmax(1)
        first, second = (log_p, log_q) if direction == "reverse" else (log_q, log_p)
        if beta is None:
            total = total + target.weight * (first.exp() * (first - second).where(~first.isneginf(), 0.0)).sum(1)
        else:
            total = total + target.weight * plain_jsd(log_p, log_q, beta)
    return total, log_p


def plain_jsd(student_logits, teacher_logits, beta):
    log_p, log_q = student_logits.log_softmax(1), teacher_logits.log_softmax(1)
    log_m = torch.logaddexp(log_q + math.log(beta), log_p + math.log1p(-beta))
    return (beta * log_q.exp() * (log_q - log_m) + (1 - beta) * log_p.exp() * (log_p - log_m)).sum(1)


def random_problem(
    tokens, width, vocab, teachers=1, dtype=torch.float32, device="cpu", noise=None, spread=3.0, bias=False, **options
):
    """Logits of standard deviation `spread`. With `noise`, each teacher is the student with logits off by that much."""

    def normal(*shape, std=1.0):
        return torch.randn(*shape, device=device).mul_(std)

    hidden, weight = normal(tokens, width), normal(vocab, width, std=spread / width**0.5)
    offsets = normal(vocab).to(dtype) if bias else None
    targets = []
    for _ in range(teachers):
        if noise is None:
            teacher = normal(tokens, width), normal(vocab, width, std=spread / width**0.5)
            teacher_offsets = normal(vocab).to(dtype) if bias else None
        else:
            teacher, teacher_offsets = (hidden + normal(tokens, width, std=noise / spread), weight), offsets
        targets.append(Target(teacher[0].to(dtype), Head(teacher[1].to(dtype), teacher_offsets), 1 / teachers))
    return Problem(hidden.to(dtype), Head(weight.to(dtype), offsets), targets, options)


def relative_error(value, exact):
    return float(torch.linalg.vector_norm(value.to(exact.dtype) - exact) / torch.linalg.vector_norm(exact))


def gradient_error(answer, exact):
    return max(relative_error(*pair) for pair in zip(answer.grads, exact.grads, strict=True))


def assert_gradients_accurate(problem, answer, exact):
    """The documented bounds: 0.5% in 16 bits; in fp32, 1e-4 or twice plain torch's error."""
    bound = 5e-3
    if problem.hidden.dtype.itemsize > 2:
        bound = max(1e-4, 2 * gradient_error(problem.plain(torch.float32), exact))
    for grad, exact_grad in zip(answer.grads, exact.grads, strict=True):
        assert relative_error(grad, exact_grad) < bound


def assert_accurate(problem, answer=None):
    answer, exact = answer or problem.fused(), problem.plain()
    assert_gradients_accurate(problem, answer, exact)
    counted = (
        problem.options.get("token_weight", torch.ones_like(exact.per_token)) * sum(t.weight for t in problem.targets)
        > 0
    )
    torch.testing.assert_close(answer.loss.double(), exact.loss, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(answer.per_token.double(), exact.per_token * counted, rtol=1e-4, atol=5e-6)
    torch.testing.assert_close(answer.entropy.double(), exact.entropy * counted, rtol=1e-4, atol=2e-5)


@contextmanager
def counted_products(monkeypatch, problem):
    """Gives a function that afterwards returns the work done, in products of all hidden states with the whole head."""

    def count():
        shapes = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
        shapes += [event.input_shapes[1:] for event in profile.events() if event.name == "aten::addmm_"]
        work = sum(math.prod(left) * right[1] for left, right, *_ in shapes)
        return work / (len(problem.hidden) * problem.head.weight.numel())

    monkeypatch.setattr(cpu_matmul, "PREFERS_ONEDNN", False)
    with torch.profiler.profile(record_shapes=True) as profile:
        yield count
