"""Does QAT keep what quantizing afterwards loses? python examples/qat_evidence.py

For each seed, a small byte-level MoE learns Python's standard library in full precision. Training then goes on twice
from that point, on the same batches: once in full precision and once with QAT. The third result is the first with its
experts quantized afterwards. Both quantized results are measured on packed weights, as they would be served.
"""

import argparse
import copy
import statistics
import sysconfig
from pathlib import Path

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from posttrain.quant import enable_qat, packed_copy

CONTEXT, BATCH, LEARNING_RATE = 64, 16, 5e-3
WAYS = ("full precision", "quantized afterwards", "QAT")


def load_text():
    """Rows of bytes to train on, and rows from other files to measure on."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))

    def rows(paths):
        data = torch.frombuffer(bytearray(b"".join(path.read_bytes() for path in paths)), dtype=torch.uint8)
        return data.unfold(0, CONTEXT, CONTEXT).long()

    return rows(path for number, path in enumerate(files) if number % 10), rows(files[::10])[::4]


def new_model():
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
        use_cache=False,
    )
    return Qwen3MoeForCausalLM(config)


def train(model, optimizer, batches, decay):
    model.train()
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (
            1 - step / len(batches) if decay else min(1, (step + 1) / 30)
        )
        model(batch, labels=batch, output_router_logits=True).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def held_out_loss(model, rows):
    model.eval()
    return sum(model(batch, labels=batch).loss.item() * len(batch) for batch in rows.split(128)) / len(rows)


def run(seed, text, held_out, shared_steps, own_steps):
    torch.manual_seed(seed)
    batches = text[torch.randint(len(text), (shared_steps + own_steps, BATCH))]
    control = new_model().to(text.device)
    optimizer = torch.optim.AdamW(control.parameters(), betas=(0.9, 0.95), fused=True)
    train(control, optimizer, batches[:shared_steps], decay=False)

    qat, qat_optimizer = copy.deepcopy((control, optimizer))
    enable_qat(qat)
    train(control, optimizer, batches[shared_steps:], decay=True)
    train(qat, qat_optimizer, batches[shared_steps:], decay=True)
    return [held_out_loss(model, held_out) for model in (control, packed_copy(control), packed_copy(qat))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--shared-steps", type=int, default=600, help="in full precision, before the runs part")
    parser.add_argument("--own-steps", type=int, default=400, help="with or without QAT, while the rate falls to zero")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    text, held_out = (rows.to(options.device) for rows in load_text())

    print("Held-out loss in nats per byte")
    print(f"{'seed':<6}" + "".join(f"{way:>22}" for way in WAYS))
    results = []
    for seed in options.seeds:
        results.append(run(seed, text, held_out, options.shared_steps, options.own_steps))
        print(f"{seed:<6}" + "".join(f"{loss:>22.4f}" for loss in results[-1]), flush=True)
    print(f"{'mean':<6}" + "".join(f"{statistics.mean(losses):>22.4f}" for losses in zip(*results, strict=True)))
    for column in (1, 2):
        gaps = [losses[column] - losses[0] for losses in results]
        print(f"{WAYS[column]} - {WAYS[0]}: {statistics.mean(gaps):+.4f}, from {min(gaps):+.4f} to {max(gaps):+.4f}")


if __name__ == "__main__":
    main()
