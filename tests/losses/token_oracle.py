"""Log-probabilities, cross-entropy and GRPO by their textbook formulas, and random problems. Benchmarks use these."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from posttrain.losses import GRPOObjective, fused_cross_entropy, fused_grpo, fused_log_probs
from tests.losses.oracle import Problem, assert_gradients_accurate, plain_logits, random_problem

_SCORING = ("temperature", "vocab_size", "support")


class Answer(NamedTuple):
    outputs: dict
    grads: list  # of hidden, weight and, if there is one, bias


def plain_log_probs(hidden, head, token_ids, dtype, support=None, **options):
    """The tokens' log-probabilities, and the entropies."""
    logits = plain_logits(hidden, head, dtype, **options)
    if support is not None:
        allowed = logits.new_zeros(len(logits), logits.shape[1] + 1, dtype=torch.bool)
        allowed = allowed.scatter_(1, support.long() + 1, True)[:, 1:]
        logits = logits.masked_fill(~allowed & allowed.any(1, keepdim=True), -math.inf)
    log_p = logits.log_softmax(1)
    return log_p.gather(1, token_ids.long()[:, None])[:, 0], torch.special.entr(log_p.detach().exp()).sum(1)


@dataclass
class CrossEntropy(Problem):
    """`targets` holds the token ids."""

    function = staticmethod(fused_cross_entropy)

    def fused(self, function=None, loss_scale=1.0, **options):
        leaves, head = self.leaves()
        out = (function or self.function)(leaves[0], head, self.targets, **self.options | options)
        out = out if isinstance(out, dict) else out._asdict()
        grads = torch.autograd.grad(out["loss"] * loss_scale, leaves)
        grads = [grad if loss_scale == 1 else grad.float() / loss_scale for grad in grads]
        return Answer({name: value.detach() for name, value in out.items()}, grads)

    def plain(self, dtype=torch.float64):
        leaves, head = self.leaves(dtype)
        out = self.formula(*self.scores(leaves[0], head, dtype))
        grads = torch.autograd.grad(out["loss"], leaves)
        return Answer({name: value.detach() for name, value in out.items()}, list(grads))

    def scores(self, hidden, head, dtype):
        options = {name: self.options[name] for name in _SCORING if name in self.options}
        return plain_log_probs(hidden, head, self.targets, dtype, **options)

    def formula(self, log_probs, entropy):
        weight = self.options.get("token_weight", torch.ones_like(entropy) / len(entropy))
        counted = weight != 0
        return {"loss": -(weight * log_probs).sum(), "log_probs": log_probs * counted, "entropy": entropy * counted}


def wavy(log_probs):
    """A loss whose gradient has either sign, and is zero for every fourth token."""
    return (log_probs * (0.7 - log_probs.detach().sin()))[torch.arange(len(log_probs)) % 4 != 3].sum()


@dataclass
class LogProbs(CrossEntropy):
    @staticmethod
    def function(*args, **options):
        log_probs = fused_log_probs(*args, **options)
        return {"loss": wavy(log_probs), "log_probs": log_probs}

    def formula(self, log_probs, entropy):
        return {"loss": wavy(log_probs), "log_probs": log_probs}


@dataclass
class GRPO(CrossEntropy):
    function = staticmethod(fused_grpo)

    def formula(self, log_probs, entropy):
        options, objective = self.options, self.options["objective"]
        lengths, old = options["lengths"], options["old_log_probs"]
        old = log_probs.detach() if old is None else old.to(log_probs.dtype)
        advantages = options["advantages"]
        if len(advantages) != len(lengths):
            advantages = advantages.split(lengths)
        weights = options.get("sequence_weight", [1 / len(lengths)] * len(lengths))
        ratio, kl = (log_probs - old).exp(), torch.zeros_like(old)
        if options.get("ref_log_probs") is not None:
            gap = options["ref_log_probs"] - log_probs
            kl = ratio * (gap.exp() - gap - 1)
        total, masked, start = 0, [], 0
        clipped, counted = torch.zeros_like(old, dtype=torch.bool), torch.zeros_like(old)
        for length, advantage, weight in zip(lengths, advantages, weights, strict=True):
            part, start = slice(start, start + length), start + length
            if not length or not weight:
                masked.append(False)
                continue
            drift = (old[part] - log_probs[part]).mean()
            off_policy = objective.delta is not None and bool(drift > objective.delta)
            dropped = torch.as_tensor(advantage < 0) & off_policy
            masked.append(bool(dropped.any()))
            free = ratio[part] * advantage
            bounded = ratio[part].clamp(1 - objective.clip_low, 1 + objective.clip_high) * advantage
            total += weight * (~dropped * torch.minimum(free, bounded) - objective.beta * kl[part]).mean()
            clipped[part], counted[part] = bounded < free, 1
        per_token = {"log_probs": log_probs * counted, "entropy": entropy * counted, "kl": kl * counted}
        return {"loss": -total, **per_token, "clipped": clipped, "masked": torch.tensor(masked, device=old.device)}


def random_tokens(
    tokens, width, vocab, dtype=torch.float32, device="cpu", kind=CrossEntropy, support=None, spread=3.0, bias=False,
    **options,
):  # fmt: skip
    """With `support`, rows of that width that hold the token, gaps and perhaps repeats, in no order."""
    base = random_problem(tokens, width, vocab, 0, dtype, device, spread=spread, bias=bias)
    scored = options.get("vocab_size", vocab)
    ids = torch.randint(scored, (tokens,), device=device)
    if support:
        rows = torch.randint(scored, (tokens, support), dtype=torch.int32, device=device)
        rows[torch.rand(tokens, support, device=device) < 0.3] = -1
        options["support"] = rows.scatter_(1, torch.randint(support, (tokens, 1), device=device), ids.int()[:, None])
    return kind(base.hidden, base.head, ids, options)


def as_grpo(problem, lengths, advantages, drifts=None, noise=0.3, reference=True, **objective):
    """The sampler's log-probabilities are the policy's, plus noise of mean zero and each sequence's drift."""
    exact, _ = problem.scores(problem.hidden, problem.head, torch.float32)
    offsets = [torch.randn_like(part) * noise for part in exact.split(lengths)]
    offsets = [each - each.mean() + drift for each, drift in zip(offsets, drifts or [0] * len(lengths), strict=True)]
    options = {
        "lengths": lengths,
        "advantages": advantages,
        "old_log_probs": exact + torch.cat(offsets),
        "ref_log_probs": exact + torch.randn_like(exact) if reference else None,
        "objective": GRPOObjective(**objective),
    }
    return GRPO(problem.hidden, problem.head, problem.targets, problem.options | options)


def random_loss(kind, tokens, *args, **options):
    """Any of the three kinds, with three tokens or more."""
    if kind is not GRPO:
        return random_tokens(tokens, *args, kind=kind, **options)
    lengths = [tokens - tokens // 3 * 2, tokens // 3, tokens // 3]
    return as_grpo(random_tokens(tokens, *args, **options), lengths, [1.0, -0.5, -1.0], [0, 0, 0.5], beta=0.1)


def with_options(problem, **options):
    return replace(problem, options=problem.options | options)


def assert_accurate(problem, answer=None):
    answer, exact = answer or problem.fused(), problem.plain()
    assert answer.outputs.keys() == exact.outputs.keys()
    for name, value in answer.outputs.items():
        torch.testing.assert_close(value.double(), exact.outputs[name].double(), rtol=1e-4, atol=2e-5, msg=name)
    assert_gradients_accurate(problem, answer, exact)


def assert_same_bits(left, right):
    for one, other in zip([*left.outputs.values(), *left.grads], [*right.outputs.values(), *right.grads], strict=True):
        assert torch.equal(one, other)
