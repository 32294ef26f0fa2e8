"""Log-probabilities, cross-entropy and GRPO beside their peers and the bare products: python -m benchmarks.log_probs"""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import harness
from benchmarks.fused_kl import floor, train_step
from posttrain.losses import GRPOObjective, Head, fused_cross_entropy, fused_grpo, fused_log_probs
from tests.losses.oracle import Problem, relative_error
from tests.losses.token_oracle import GRPO, plain_log_probs, random_tokens

# tokens, width, vocabulary, tokens in a sequence; the first is the headline. The second's sequences outgrow a chunk.
CASES = {
    "cpu": [(1024, 576, 49152, 128), (2048, 576, 32768, 1024)],
    "cuda": [(8192, 4096, 151936, 1024), (32768, 4096, 151936, 8192), (2048, 2048, 128256, 256)],
}
OBJECTIVE = GRPOObjective(beta=0.04)
SUPPORT_WIDTH = 1024
CHECKED_TOKENS = 64


def ours(hidden, weight, ids, **options):
    return fused_log_probs(hidden, Head(weight), ids, **options)


def trl(hidden, weight, ids, support=None):
    from trl.kernels import ChunkedLogProbFunction

    return ChunkedLogProbFunction.apply(hidden, weight, None, ids, 1.0, 8192, None, 1.0, (), support)[0]


def torch_chunked(hidden, weight, ids, reduction):
    from torch.nn import LinearCrossEntropyOptions

    return F.linear_cross_entropy(hidden, weight, ids, reduction=reduction, options=LinearCrossEntropyOptions())


def liger_cross_entropy(hidden, weight, ids):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)(weight, hidden, ids)


LOG_PROBS = {"posttrain": ours, "TRL": trl, "torch, chunked": lambda *args: -torch_chunked(*args, "none")}


def floors(problem):
    """The three products alone."""
    bare = Problem(problem.hidden, problem.head, [])
    tuned = {} if problem.hidden.is_cuda else {"floor, tuned products": partial(floor, bare, True)}
    return {"floor, torch.mm": partial(floor, bare, False), **tuned}


def training(problem, losses):
    return {name: partial(train_step, problem, loss, compiles="Liger" in name) for name, loss in losses.items()}


def scoring_contenders(problem):
    inputs = problem.hidden, problem.head.weight, problem.targets
    return {name: partial(partial, function, *inputs) for name, function in LOG_PROBS.items()}


def log_prob_contenders(problem):
    def mean(function, *args):
        return -function(*args).mean()

    return training(problem, {name: partial(mean, function) for name, function in LOG_PROBS.items()})


def cross_entropy_contenders(problem):
    losses = {
        "posttrain": lambda hidden, weight, ids: fused_cross_entropy(hidden, Head(weight), ids).loss,
        "torch, chunked": partial(torch_chunked, reduction="mean"),
        "torch, plain": lambda hidden, weight, ids: F.cross_entropy((hidden @ weight.T).float(), ids),
    }
    if problem.hidden.is_cuda:
        losses["Liger"] = liger_cross_entropy
    return training(problem, losses) | floors(problem)


def grpo_contenders(problem):
    options = problem.options
    count, advantages = len(options["lengths"]), options["advantages"]
    old, ref = (options[name].view(count, -1) for name in ("old_log_probs", "ref_log_probs"))

    def liger(hidden, weight, ids):
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        loss = LigerFusedLinearGRPOLoss(beta=OBJECTIVE.beta, loss_type="grpo", use_bias_correction_kl=True)
        inputs = hidden.view(*old.shape, -1), weight, ids.view_as(old), torch.ones_like(old), advantages
        return loss(*inputs, ref_per_token_logps=ref, old_per_token_logps=old)[0]

    def on_trl(hidden, weight, ids):
        log_probs = trl(hidden, weight, ids, options.get("support"))
        return problem.formula(log_probs, torch.zeros_like(log_probs))["loss"]

    losses = {
        "posttrain": lambda hidden, weight, ids: fused_grpo(hidden, Head(weight), ids, **options).loss,
        "TRL's log-probabilities": on_trl,
    }
    if "support" not in options:
        losses["Liger"] = liger
    return training(problem, losses) | floors(problem)


def on_policy(problem, length, ids_per_token=None):
    """Sequences of alternating advantage, none masked or clipped, so that no product is skipped.

    Supports are drawn uniformly, which is the worst case: real ones share more ids.
    """
    hidden, ids, options = problem.hidden, problem.targets, {}
    if ids_per_token:
        support = torch.randint(len(problem.head.weight), (len(ids), SUPPORT_WIDTH), device=ids.device).int()
        support[:, 0], support[:, ids_per_token:] = ids, -1
        options["support"] = support
    old = ours(hidden, problem.head.weight, ids, **options)
    count = len(ids) // length
    options |= {
        "lengths": [length] * count,
        "advantages": 1.0 - 2 * (torch.arange(count, device=ids.device) % 2),
        "old_log_probs": old,
        "ref_log_probs": old + 0.1 * torch.randn_like(old),
        "objective": OBJECTIVE,
    }
    return GRPO(hidden, problem.head, ids, options)


def error_against_float64(problem, gradient):
    """Scores the first tokens' log-probabilities, or the gradient of their hidden states."""
    first, support = slice(CHECKED_TOKENS), problem.options.get("support")
    hidden = problem.hidden[first].double().requires_grad_()
    support = None if support is None else support[first]
    log_probs, _ = plain_log_probs(hidden, problem.head, problem.targets[first], torch.float64, support)
    if not gradient:
        return lambda values: relative_error(values[first], log_probs.detach())
    rest = problem.options.get("old_log_probs", log_probs.new_zeros(len(problem.hidden)))[CHECKED_TOKENS:]
    whole = torch.cat([log_probs, rest])
    (exact,) = torch.autograd.grad(problem.formula(whole, torch.zeros_like(whole))["loss"], hidden)
    return lambda grads: relative_error(grads[0][first], exact)


# name: contenders, and for GRPO the ids in a token's support (0: no support)
TABLES = {
    "log-probabilities, forward only": (scoring_contenders, None),
    "log-probabilities": (log_prob_contenders, None),
    "cross-entropy": (cross_entropy_contenders, None),
    "GRPO": (grpo_contenders, 0),
    "GRPO, supports of 32": (grpo_contenders, 32),
    "GRPO, supports of 1024": (grpo_contenders, 1024),
}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--case", type=int, nargs=4, action="append", metavar=("N", "H", "V", "LENGTH"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default float32 on CPU, bfloat16 on CUDA")
    parser.add_argument("--only", nargs="+", default=[""], help="beside posttrain, contenders whose names start so")
    parser.add_argument("--tables", nargs="+", choices=TABLES, help="by default all, and GRPO alone after the headline")
    options = parser.parse_args()
    device, report = options.device, harness.Report(options)
    dtype = options.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    # So that no timed call pays for an import.
    harness.race(log_prob_contenders(random_tokens(16, 16, 64, getattr(torch, dtype), device)), device, rounds=1)
    cases = options.case or CASES[device.type][: 1 if options.quick else None]
    for index, (tokens, width, vocab, length) in enumerate(cases):
        torch.manual_seed(0)
        torch.compiler.reset()
        base = random_tokens(tokens, width, vocab, getattr(torch, dtype), device)
        for table in options.tables or (["GRPO"] if index else list(TABLES)[: 5 if options.quick else None]):
            contenders, support = TABLES[table]
            problem = base if support is None else on_policy(base, length, support)
            chosen = {
                name: each
                for name, each in contenders(problem).items()
                if name.startswith(("posttrain", *options.only))
            }
            score = error_against_float64(problem, gradient=contenders is not scoring_contenders)
            results = harness.race(chosen, device, score, seconds=3.0)
            title = f"{table}: N={tokens} H={width} V={vocab} {dtype}"
            title += "" if support is None else f", sequences of {length}"
            report.race(title, results, error=lambda result: result.score)


if __name__ == "__main__":
    main()
