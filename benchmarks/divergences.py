"""The JSD, a function of logits and the KL with a reward, beside the KL's floor: python -m benchmarks.divergences"""

import logging
from functools import partial
from logging.handlers import BufferingHandler

import torch

from benchmarks import harness
from benchmarks.fused_kl import floor, train_step
from posttrain.losses import Head, PolicyGradient, fused_divergence, fused_grpo, fused_jsd, fused_kl
from tests.losses.oracle import plain_jsd, plain_logits, random_problem, relative_error

# tokens, width, vocabulary
CASES = {"toy": (8, 32, 256), "cpu": (1024, 576, 49152), "cuda": (8192, 4096, 151936)}
_CHECKED_TOKENS = 128
_LARGEST_ERROR = 0.01


def reverse_kl(student, teacher):
    log_p = student.log_softmax(1)
    return (log_p.exp() * (log_p - teacher.log_softmax(1))).sum(1)


def jsd(student, teacher):
    return plain_jsd(student, teacher, beta=0.5)


def losses(token_ids, advantages):
    """By name, a fused loss, and each token's loss as a formula of the two sides' logits."""

    def fused(function, **options):
        return lambda hidden, weight, targets: function(hidden, Head(weight), targets, **options).loss

    def in_two_calls(hidden, weight, targets):
        reward = fused_grpo(hidden, Head(weight), token_ids, [len(hidden)], advantages).loss
        return fused_kl(hidden, Head(weight), targets).loss + reward

    def kl_and_reward(student, teacher):
        log_probs = student.log_softmax(1).gather(1, token_ids[: len(student), None])[:, 0]
        return reverse_kl(student, teacher) - advantages[: len(student)] * log_probs

    own_function, policy = fused(fused_divergence, fn=jsd), PolicyGradient(token_ids, advantages)
    return {
        "fused_kl": (fused(fused_kl), reverse_kl),
        "fused_jsd": (fused(fused_jsd), jsd),
        "fused_kl with a policy gradient": (fused(fused_kl, policy_gradient=policy), kl_and_reward),
        "fused_kl + fused_grpo": (in_two_calls, kl_and_reward),
        "fused_divergence of the JSD, never compiled": (torch.compiler.set_stance("force_eager")(own_function), jsd),
        "fused_divergence of the JSD": (own_function, jsd),
    }


def error_against_float64(problem, formula):
    """Scores the gradient of the first tokens' hidden states."""
    first, (teacher,) = slice(_CHECKED_TOKENS), problem.targets
    hidden = problem.hidden[first].double().requires_grad_()
    student_logits = plain_logits(hidden, problem.head, torch.float64)
    teacher_logits = plain_logits(teacher.hidden[first], teacher.head, torch.float64)
    (exact,) = torch.autograd.grad(formula(student_logits, teacher_logits).sum() / len(problem.hidden), hidden)
    return lambda grads: relative_error(grads[0][first], exact)


def measure(problem, loss, formula):
    """A warning counts as a failure, since that is how `fused_divergence` tells that it could not compile."""
    device, logger = problem.hidden.device, logging.getLogger("posttrain.losses")
    contenders = {"posttrain": partial(train_step, problem, loss), "floor": partial(floor, problem, tuned=False)}
    logger.addHandler(warnings := BufferingHandler(capacity=100))
    ours, bare = harness.race(contenders, device, error_against_float64(problem, formula)).values()
    logger.removeHandler(warnings)
    if failure := ours.failure or bare.failure:
        return {"failure": failure}
    faults = [record.getMessage() for record in warnings.buffer]
    faults += ["the gradient is wrong"] * (not ours.score < _LARGEST_ERROR)
    return {
        "ms": ours.seconds * 1e3,
        "time / floor": ours.seconds / bare.seconds,
        "peak MiB": ours.peak_mib,
        "gradient error": ours.score,
        "failure": "; ".join(faults) or None,
    }


def main():
    options = harness.parser(__doc__, toy=True).parse_args()
    device, report = options.device, harness.Report(options)
    tokens, width, vocab = CASES["toy" if options.toy else device.type]
    dtype = torch.bfloat16 if options.toy or device.type == "cuda" else torch.float32
    torch.manual_seed(0)
    problem = random_problem(tokens, width, vocab, dtype=dtype, device=device, noise=0.5)
    # So small that the reward's gradient does not hide an error in the KL's.
    advantages = 0.05 * torch.randn(tokens, device=device)
    for name, (loss, formula) in losses(torch.randint(vocab, (tokens,), device=device), advantages).items():
        report.row(f"N={tokens} H={width} V={vocab} {dtype}", {"loss": name} | measure(problem, loss, formula))


if __name__ == "__main__":
    main()
