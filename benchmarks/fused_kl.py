"""fused_kl or fused_jsd, forward and backward, beside its peers and the bare matmuls: python -m benchmarks.fused_kl"""

from dataclasses import replace
from functools import partial

import torch

from benchmarks import harness
from posttrain import matmul
from posttrain.losses import Head, Target, fused_jsd, fused_kl
from posttrain.losses.workspace import CUDA_BUDGET, plan_spans
from tests.losses.oracle import plain_jsd, plain_kl, random_problem, relative_error

# tokens, width, vocabulary, teachers; the first two are the headline
CASES = {
    "cpu": [
        (1024, 576, 49152, 1),
        (512, 576, 49152, 4),
        (256, 576, 32768, 1),
        (256, 7168, 32768, 1),
        (256, 2048, 151936, 1),
        (256, 1152, 262144, 1),
        (4096, 576, 32768, 1),
    ],
    "cuda": [
        (8192, 4096, 151936, 1),
        (8192, 4096, 151936, 4),
        (256, 576, 32768, 1),
        (2048, 2048, 128256, 1),
        (8192, 7168, 129280, 1),
        (4096, 2560, 262144, 1),
        (65536, 4096, 151936, 1),
    ],
}
LARGEST_PLAIN_LOGITS = {"cpu": 3e8, "cuda": 2e9}


def bytes_moved(tokens, width, vocab):
    """By part: the GPU memory traffic of a bf16 reverse KL to one teacher, with a trained head. A count, not a time.

    Each operand of a matmul counts once, and what has the size of the hidden states is left out.
    """
    head, logits = 2 * vocab * width, 4 * tokens * vocab
    plan = plan_spans(CUDA_BUDGET, tokens, vocab, width, 2, 2 * head)
    return {
        # The first span writes the head's gradient without reading it.
        "heads and the head's gradient": (plan.head_passes(tokens, True) - 2) * head,
        "logits: two sides, each written once and read twice": 6 * logits,
        "their bf16 gradient: written once and read twice": 3 * logits // 2,
        "rounding the head's gradient": 3 * head,
    }


def ours(hidden, weight, targets, beta=None):
    return (
        fused_kl(hidden, Head(weight), targets) if beta is None else fused_jsd(hidden, Head(weight), targets, beta)
    ).loss


def trl(hidden, weight, target, beta=1.0):
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    return ChunkedDivergenceFunction.apply(hidden, weight, None, target.hidden, target.head.weight, None, beta)[
        0
    ].mean()


def liger_chunked(hidden, weight, target, beta=1.0):
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta)
    return loss(hidden, weight, target.hidden, target.head.weight, hidden.new_zeros(len(hidden), dtype=torch.long))


def liger_triton(hidden, weight, target, beta=1.0):
    from liger_kernel.transformers import LigerFusedLinearJSD

    loss = LigerFusedLinearJSD(jsd_beta=beta, accum_dtype=torch.float32)
    return loss(hidden, weight, target.hidden, target.head.weight, hidden.new_zeros(len(hidden), dtype=torch.long))


@torch.compile(dynamic=False)
def compiled_plain(hidden, weight, targets, beta=None):
    # Products in the inputs' dtype and the rest in fp32, as people write it.
    sides = [(hidden, weight), *((target.hidden, target.head.weight) for target in targets)]
    log_p, *log_qs = [torch.log_softmax((states @ head.T).float(), 1) for states, head in sides]
    if beta is not None:
        return sum(t.weight * plain_jsd(log_p, log_q, beta).mean() for t, log_q in zip(targets, log_qs, strict=True))
    return sum(
        t.weight * (log_p.exp() * (log_p - log_q)).sum(1).mean() for t, log_q in zip(targets, log_qs, strict=True)
    )


def train_step(problem, loss, compiles=False):
    def run():
        leaves, _ = problem.leaves()
        return torch.autograd.grad(loss(*leaves, problem.targets), leaves)

    run.compiles = compiles
    return run


def once_per_teacher(peer, hidden, weight, targets, **options):
    return sum(target.weight * peer(hidden, weight, target, **options) for target in targets)


def on_concatenated_heads(problem, peer):
    """One wide teacher with the weighted sum of the logits: the reverse KL's gradient, but not its value."""
    hidden = torch.cat([target.hidden * target.weight for target in problem.targets], dim=1)
    head = Head(torch.cat([target.head.weight for target in problem.targets], dim=1))
    return train_step(replace(problem, targets=[Target(hidden, head)]), partial(once_per_teacher, peer), compiles=True)


def floor(problem, tuned):
    """The K + 3 products alone, into buffers that already exist: by torch.mm, or by the routines that fused_kl uses."""
    hidden, weight = problem.hidden, problem.head.weight
    rows = min(len(hidden), 8192 if hidden.is_cuda else 1024)
    dtype = torch.float32 if tuned else hidden.dtype
    logits, d_weight = hidden.new_zeros(rows, len(weight), dtype=dtype), torch.zeros_like(weight, dtype=dtype)

    def run():
        for start in range(0, len(hidden), rows):
            part = slice(start, start + rows)
            out = logits[: len(hidden[part])]
            for side in (*problem.targets, problem):
                if tuned:
                    matmul.project(side.hidden[part], side.head.weight, out)
                else:
                    torch.mm(side.hidden[part], side.head.weight.T, out=out)
            if tuned:
                matmul.input_gradient(out, weight, dtype)
                matmul.add_weight_gradient(d_weight, out, hidden[part], overwrite=start == 0)
            else:
                torch.mm(out, weight)
                d_weight.addmm_(out.T, hidden[part], beta=int(start > 0))

    return run


def contenders(problem):
    kind = problem.hidden.device.type

    def step(loss, compiles=False):
        return partial(train_step, problem, partial(loss, **problem.options), compiles)

    entries = {"posttrain": step(ours), "floor, torch.mm": partial(floor, problem, False)}
    peers = {"TRL": trl, "Liger, chunked": liger_chunked}
    if kind == "cuda":
        peers["Liger, Triton"] = liger_triton
    else:
        entries["floor, tuned products"] = partial(floor, problem, True)
    for name, peer in peers.items():
        entries[name] = step(partial(once_per_teacher, peer), compiles=peer is liger_chunked)
        if len(problem.targets) > 1 and "beta" not in problem.options:
            entries[f"{name}, concatenated heads"] = partial(on_concatenated_heads, problem, peer)
    if len(problem.hidden) * len(problem.head.weight) * len(problem.targets) <= LARGEST_PLAIN_LOGITS[kind]:
        entries["torch.compile, plain"] = step(compiled_plain, compiles=True)
    return entries


def error_against_float64(problem, tokens=128):
    """Scores gradients by their first rows for the hidden states; in small problems, by all of both."""
    count = len(problem.hidden)
    if count * problem.head.weight.numel() < 4e10:
        exact = problem.plain().grads
        return lambda grads: max(relative_error(*pair) for pair in zip(grads, exact, strict=True))
    hidden = problem.hidden[:tokens].double().requires_grad_()
    targets = [replace(target, hidden=target.hidden[:tokens]) for target in problem.targets]
    losses, _ = plain_kl(hidden, problem.head, targets, torch.float64, **problem.options)
    (exact,) = torch.autograd.grad(losses.sum() / count, hidden)
    return lambda grads: relative_error(grads[0][:tokens], exact)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--case", type=int, nargs=4, action="append", metavar=("N", "H", "V", "K"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default float32 on CPU, bfloat16 on CUDA")
    parser.add_argument("--only", nargs="+", default=[""], help="beside posttrain, contenders whose names start so")
    parser.add_argument("--jsd", type=float, metavar="BETA", help="the JSD, with 0 < BETA < 1, not the reverse KL")
    options = parser.parse_args()
    loss, label = ({}, "") if options.jsd is None else ({"beta": options.jsd}, f"JSD({options.jsd}) ")
    device, report = options.device, harness.Report(options)
    dtype = options.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    # So that no timed call pays for an import.
    warm_up = contenders(random_problem(16, 16, 64, dtype=getattr(torch, dtype), device=device, **loss))
    harness.race({name: warm_up[name] for name in ("posttrain", "TRL")}, device, rounds=1)
    for tokens, width, vocab, teachers in options.case or CASES[device.type][: 2 if options.quick else None]:
        torch.manual_seed(0)
        torch.compiler.reset()
        problem = random_problem(tokens, width, vocab, teachers, getattr(torch, dtype), device, noise=0.05, **loss)
        # Equal heads in the same memory would stay in the cache.
        problem.targets = [replace(each, head=Head(each.head.weight.clone())) for each in problem.targets]
        chosen = {
            name: each for name, each in contenders(problem).items() if name.startswith(("posttrain", *options.only))
        }
        results = harness.race(chosen, device, error_against_float64(problem))
        gradients = (problem.hidden.nbytes + problem.head.weight.nbytes) / harness.MIB
        title = f"{label}N={tokens} H={width} V={vocab} K={teachers} {dtype} (the gradients take {gradients:.0f} MiB)"
        report.race(title, results, **{"gradient error": lambda result: result.score})


if __name__ == "__main__":
    main()
