"""A distill step on one very long sample, with two teachers, split over CPU ranks: python -m benchmarks.long_sample

The sample is a given completion, so all its tokens are scored and trained, and none is sampled.
"""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import harness
from benchmarks.random_models import save_random_model
from posttrain.recipes import DistillConfig, distill
from posttrain.training import read_metrics

_SMALL = {"vocab_size": 512, "num_hidden_layers": 2, "hidden_size": 64, "max_position_embeddings": 1 << 21}
_SMALL |= {"num_attention_heads": 2, "head_dim": 32, "sliding_window": 128, "initializer_range": 0.1}
SLIDING = _SMALL | {"model_type": "mistral", "num_key_value_heads": 1, "intermediate_size": 128}
DEEPSEEK_V4 = _SMALL | {
    "model_type": "deepseek_v4",
    "hidden_size": 32,
    "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["moe", "moe"],
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "index_n_heads": 1,
    "index_head_dim": 32,
    "index_topk": 16,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 3,
}
# The student's shape, and the lengths to run. The teachers are sliding-window models.
CASES = {"sliding": (SLIDING, [1 << 20]), "deepseek-v4": (DEEPSEEK_V4, [(1 << 18) // 10, 1 << 18])}


def step(rank, config, meeting):
    """This rank's resident GiB before the run, and at its peak."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(config.context_parallel))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting, rank=rank, world_size=config.context_parallel)
    before = harness.process_mib("VmRSS")
    distill(config)
    dist.destroy_process_group()
    return before / 1024, harness.process_mib("VmHWM") / 1024


def measure(folder, shape, tokens, ranks):
    cpu = torch.device("cpu")
    teachers = {name: save_random_model(folder / name, SLIDING, cpu, seed) for seed, name in enumerate("ab", 1)}
    # With the prompt and the end token, a byte each.
    text = np.random.default_rng(0).integers(ord("a"), ord("z"), tokens - 2, np.uint8).tobytes().decode()
    config = DistillConfig(
        student=save_random_model(folder / "student", shape, cpu),
        teachers=teachers,
        prompts=[{"prompt": "x", "completion": text}],
        out=folder / "run",
        steps=1,
        teacher_warmup_steps=1,
        batch_size=1,
        max_new_tokens=tokens - 1,
        device="cpu",
        gradient_checkpointing=True,
        context_parallel=ranks,
    )
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(step, rank, config, f"file://{folder}/meeting") for rank in range(ranks)]
        before, peak = max((job.result() for job in jobs), key=lambda sizes: sizes[1])
    (row,) = read_metrics(config.out)
    results = {"trained tokens": row["tokens"], "ranks": ranks, "seconds": row["seconds"], "loss": row["loss"]}
    return results | {"peak GiB": peak, "above the start": peak - before, "planned GiB": row["planned_memory_gb"]}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--tokens", type=int, action="append", help="in place of the case's lengths")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    report = harness.Report(options)
    for name in options.case or CASES:
        shape, lengths = CASES[name]
        for tokens in options.tokens or lengths:
            with tempfile.TemporaryDirectory() as folder:
                results = measure(Path(folder), shape, tokens, options.ranks)
            report.row("One step, with the memory of the fullest rank", {"student": name, **results})


if __name__ == "__main__":
    main()
