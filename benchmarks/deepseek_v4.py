"""DeepSeek-V4 in linear memory beside transformers' dense attention: python -m benchmarks.deepseek_v4"""

from functools import partial

import torch

from benchmarks import harness
from benchmarks.random_models import random_model
from posttrain.data import Sample
from posttrain.models.backbone import Backbone
from posttrain.models.decoding.decoder import Span
from posttrain.models.decoding.deepseek_v4 import CompressedDecoder
from posttrain.models.decoding.general import CachedDecoder
from posttrain.models.head import last_hidden_states

TOKENS, TARGET_SPEEDUP, TARGET_SAVING = 8192, 4, 10
_DECODED = 4  # tokens for each row in one timing

# The window, the rates of compression, the top-k and the hyper-connections are the released model's.
_TWO_LAYERS = {"model_type": "deepseek_v4", "vocab_size": 256, "num_hidden_layers": 2, "mlp_layer_types": ["moe"] * 2}
_TWO_LAYERS |= {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"], "n_routed_experts": 8}
_NARROW = _TWO_LAYERS | dict.fromkeys(["hidden_size", "head_dim", "index_head_dim", "moe_intermediate_size"], 32)
_NARROW |= {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "num_attention_heads": 2, "index_n_heads": 4}
_NARROW |= {"num_experts_per_tok": 2, "initializer_range": 0.1}
_TOY = _NARROW | {"sliding_window": 2, "index_topk": 2, "hc_sinkhorn_iters": 2, "index_n_heads": 32}
_TOY |= {"compress_rates": {"heavily_compressed_attention": 4, "compressed_sparse_attention": 2}}
# With all 64 heads, the dense pass would not fit 80 GB.
SHAPES = {"cpu": _NARROW, "cuda": _TWO_LAYERS | {"num_attention_heads": 32}}


def race_training(report, model, tokens):
    token_ids = torch.randint(model.config.vocab_size, (tokens + 1,), dtype=torch.int32)
    backbone, sample = Backbone(model), Sample("sample", token_ids, torch.arange(tokens + 1) > 0)
    if not backbone.packs:
        raise RuntimeError("the probe found that the linear layers differ from transformers'")
    inputs = token_ids[None, :-1].to(model.device, torch.long)

    def forward_and_backward(forward):
        hidden = forward()
        hidden[:, ::2].sum().backward()
        model.zero_grad()
        return hidden.detach().float()

    ours = partial(forward_and_backward, lambda: backbone([sample]))
    dense = partial(forward_and_backward, lambda: last_hidden_states(model, inputs, use_cache=False)[0])
    expected = ours()
    results = harness.race(
        {"posttrain": lambda: ours, "transformers": lambda: dense},
        model.device,
        lambda hidden: float(((hidden - expected).norm(dim=1) / expected.norm(dim=1)).median()),
    )
    title = f"Forward and backward, {tokens} tokens, two layers of width {model.config.hidden_size}"
    title += f" (targets: {TARGET_SPEEDUP} times the speed, 1/{TARGET_SAVING} of the memory)"
    least = results["posttrain"].peak_mib
    columns = {"memory / posttrain": lambda result: least and result.peak_mib / least}
    report.race(title, results, **columns, **{"median difference": lambda result: result.score})


@torch.no_grad()
def race_decoding(report, model, rows, longest):
    lengths = [max(1, longest * (row + 1) // rows) for row in range(rows)]
    tokens = torch.randint(model.config.vocab_size, (rows, longest + 16 * _DECODED)).tolist()

    def prepare(make):
        decoder, ends = make(), list(lengths)
        for row, length in enumerate(lengths):
            decoder.forward([Span(row, tokens[row], 0, length)])

        def decode():
            for _ in range(_DECODED):
                decoder.forward([Span(row, tokens[row], end, end + 1) for row, end in enumerate(ends)])
                ends[:] = [end + 1 for end in ends]

        return decode

    makers = {
        "posttrain": partial(CompressedDecoder, model),
        "transformers' cache": partial(CachedDecoder, model, pads=False, chunks=True),
    }
    results = harness.race({name: partial(prepare, make) for name, make in makers.items()}, model.device, seconds=3.0)
    report.race(f"{_DECODED} decoding steps of {rows} rows of unequal length, up to {longest} tokens", results)


def main():
    parser = harness.parser(__doc__, toy=True)
    parser.add_argument("--tokens", type=int, default=TOKENS)
    options = parser.parse_args()
    device, report = options.device, harness.Report(options)
    model = random_model(_TOY if options.toy else SHAPES[device.type], device)
    if device.type == "cpu":
        model.float()
    race_training(report, model, 12 if options.toy else options.tokens)
    race_decoding(report, model, *((2, 8) if options.toy else (16, options.tokens * 3 // 8)))


if __name__ == "__main__":
    main()
