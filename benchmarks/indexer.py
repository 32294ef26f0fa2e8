"""The indexer's top-k beside torch.topk, and its selection beside the plain formula: python -m benchmarks.indexer"""

from functools import partial

import torch

from benchmarks import harness
from posttrain.quant.indexer import hadamard, index_scores, pack_keys, select_keys, top_k
from posttrain.quant.mxfp4 import fake_quantize

HEADS, HEAD_DIM = 64, 128  # DeepSeek-V4's
TARGET_SPEEDUP, PAPER_RECALL = 2.0, 0.997
# rows, keys, k; the first four are the headline
TOP_K_CASES = {
    kind: [
        (rows, keys, k)
        for keys, k in [(1 << 16, 1024), (1 << 18, 512), (1 << 16, 512), (1 << 17, 1024), (1 << 18, 1024)]
        for rows in (prefill_rows, 1)
    ]
    for kind, prefill_rows in (("cpu", 32), ("cuda", 512))
}
# sequences, queries in each, keys, k; the first is the headline
SELECTION_CASES = {
    "cpu": [(1, 32, 1 << 16, 512), (4, 1, 1 << 16, 512)],
    "cuda": [(1, 512, 1 << 16, 512), (32, 1, 1 << 18, 1024)],
}
ROUNDS = 41


def gaussian_inputs(batch, count, key_count, device):
    shapes = (batch, count, HEADS, HEAD_DIM), (batch, key_count, HEAD_DIM), (batch, count, HEADS)
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]


def recall(selected, scores):
    """The share of the selection that is also in the top k of the fp32 `scores`."""
    wanted = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(selected.shape[-1]).indices, True)
    return wanted.gather(-1, selected).float().mean().item()


def top_k_row(scores, k, kind):
    """Each contender starts from scores that are already in its dtype, as its scorer would leave them."""
    rounded = scores.bfloat16()
    contenders = {
        "posttrain": lambda: partial(top_k, rounded, k),
        "fp32": lambda: partial(torch.topk, scores, k),
        "fp32 unsorted": lambda: partial(torch.topk, scores, k, sorted=False),
        "bf16 unsorted": lambda: partial(torch.topk, rounded, k, sorted=False),
    }
    results = harness.race(contenders, scores.device, seconds=1.0, rounds=ROUNDS)
    row = {"scores": kind, "rows": len(scores), "keys": scores.shape[1], "k": k}
    if failures := [result.failure for result in results.values() if result.failure]:
        return row | {"failure": failures[0]}
    fastest_fp32 = min(results[name].seconds for name in ("fp32", "fp32 unsorted"))
    return row | {
        **{f"{name} ms": result.seconds * 1e3 for name, result in results.items()},
        "speedup": fastest_fp32 / results["posttrain"].seconds,
        "recall %": round(100 * recall(top_k(rounded, k), scores), 1) if kind == "indexer" else None,
    }


def top_k_rows(cases, device, quick):
    most_rows, most_keys = (max(case[axis] for case in cases) for axis in (0, 1))
    scores = index_scores(*gaussian_inputs(1, most_rows, most_keys, device), dtype=torch.float32)[0]
    for rows, keys, k in cases:
        yield top_k_row(scores[:rows, :keys].contiguous(), k, "indexer")
    if not quick:
        rows, keys, k = cases[0]
        sample = scores[:rows, :keys]
        awkward = {"negative": sample - sample.max(), "rising": sample.sort().values, "equal": torch.ones_like(sample)}
        yield from (top_k_row(values, k, kind) for kind, values in awkward.items())


def plain_selection(queries, keys, weights, k):
    """transformers' formula on the same rounded values. The keys are rounded already, as a cache would hold them."""
    dots = fake_quantize(hadamard(queries)).float() @ keys.float().mT[:, None]
    return (dots.relu_().mul_(weights.float()[..., None])).sum(2).topk(k).indices


def race_selection(report, device, batch, count, key_count, k):
    queries, keys, weights = gaussian_inputs(batch, count, key_count, device)
    packed = pack_keys(keys)
    exact = index_scores(queries, packed, weights, dtype=torch.float32)
    contenders = {
        "posttrain": lambda: partial(select_keys, queries, packed, weights, k),
        "plain torch": lambda: partial(plain_selection, queries, packed.dequantize(torch.bfloat16), weights, k),
    }
    results = harness.race(contenders, device, partial(recall, scores=exact), seconds=4.0)
    title = f"Scores and top-{k}: {batch} x {count} queries, {key_count} keys, {HEADS} heads of {HEAD_DIM}"
    report.race(title, results, **{"recall %": lambda result: 100 * result.score})


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--case", type=int, nargs=3, action="append", metavar=("ROWS", "KEYS", "K"))
    parser.add_argument("--only", choices=["top-k", "selection"])
    options = parser.parse_args()
    device, report = options.device, harness.Report(options)
    torch.manual_seed(0)
    if options.only != "selection":
        cases = options.case or TOP_K_CASES[device.type][: 4 if options.quick else None]
        title = (
            f"bf16 top_k beside torch.topk. Speedup is over the faster fp32 call (target {TARGET_SPEEDUP:.0f}); "
            f"recall is of the fp32 set (the DeepSeek-V4 report has {PAPER_RECALL:.1%})"
        )
        report.table(title, list(top_k_rows(cases, device, options.quick)))
    if options.only != "top-k":
        chosen = [(1, *case) for case in options.case or []]
        for case in chosen or SELECTION_CASES[device.type][: 1 if options.quick else None]:
            race_selection(report, device, *case)


if __name__ == "__main__":
    main()
