"""A QAT training step, packed decoding and packed memory, beside the dense model: python -m benchmarks.qat"""

from copy import deepcopy
from functools import partial

import torch
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from benchmarks import harness
from posttrain.quant import enable_qat, packed_copy, refresh_packed

# layers, width, experts, an expert's width, experts a token, tokens in a training step
# On CPU these are layers of Granite 3.1 1B-A400M, and on CUDA of Qwen3-30B-A3B.
SIZES = {"cpu": (1, 1024, 32, 512, 8, 1024), "cuda": (4, 2048, 128, 768, 8, 16384)}
DECODE_BATCHES = {"cpu": (1, 8, 32), "cuda": (16, 1, 128, 512)}  # the first is the headline
VOCAB_SIZE = 1024  # small, so that the head does not hide the experts
DECODE_STEPS = 8


def new_model(layers, width, experts, expert_width, per_token, dtype, device):
    config = Qwen3MoeConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=1,
        num_experts=experts,
        num_experts_per_tok=per_token,
        moe_intermediate_size=expert_width,
    )
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def all_experts(model):
    return [layer.mlp.experts for layer in model.model.layers]


def enable_torchao(model):
    """torchao has no QAT for fused experts, so its compiled rounding goes in as a parametrization."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    @torch.compile(dynamic=False)
    def rounded(weight):
        return MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL).dequantize(weight.dtype)

    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda _, weight: rounded(weight.detach()))
        backward = staticmethod(lambda _, grad: grad)

    class Rounding(torch.nn.Module):
        forward = staticmethod(StraightThrough.apply)

    for experts in all_experts(model):
        for name in ("gate_up_proj", "down_proj"):
            parametrize.register_parametrization(experts, name, Rounding(), unsafe=True)


def training_step(model, tokens, prepare):
    model = deepcopy(model).train()
    prepare(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step():
        with parametrize.cached():
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step.compiles = prepare is enable_torchao
    return step


def decoding(make_model, tokens):
    lengths = {"min_new_tokens": DECODE_STEPS, "max_new_tokens": DECODE_STEPS}
    return partial(make_model().eval().generate, tokens, attention_mask=torch.ones_like(tokens), **lengths)


def memory_rows(model, packed):
    bf16 = sum(2 * weight.numel() for experts in all_experts(model) for weight in experts.parameters())
    held = sum(tensor.nbytes for experts in all_experts(packed) for tensor in experts.state_dict().values())
    return [
        {"experts": name, "MiB": size / harness.MIB, "of bf16": size / bf16}
        for name, size in (("packed", held), ("bf16", bf16))
    ]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--size", type=int, nargs=6, metavar=("LAYERS", "H", "E", "I", "K", "TOKENS"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default float32 on CPU, bfloat16 on CUDA")
    parser.add_argument("--no-peers", action="store_true", help="leave out torchao, which must compile first")
    options = parser.parse_args()
    device, report = options.device, harness.Report(options)
    dtype = getattr(torch, options.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    *shape, count = options.size or SIZES[device.type]
    torch.manual_seed(0)
    model = new_model(*shape, dtype, device)
    title = "L={} H={} E={} I={} k={} {}".format(*shape, dtype)

    ways = {"posttrain": enable_qat, "no QAT": lambda _: None}
    if not options.no_peers:
        ways["torchao, compiled"] = enable_torchao
    if not options.quick:
        ways["posttrain, FP8 compute"] = partial(enable_qat, compute="fp8")
    tokens = torch.randint(VOCAB_SIZE, (4, count // 4), device=device)
    steps = {name: partial(training_step, model, tokens, prepare) for name, prepare in ways.items()}
    report.race(f"Training step of {count} tokens, {title}", harness.race(steps, device))

    packed = packed_copy(model)
    models = {"posttrain": lambda: packed, "dense": lambda: model}
    if dtype != torch.bfloat16:
        models["dense bf16"] = lambda: deepcopy(model).bfloat16()
    for batch in DECODE_BATCHES[device.type][: 1 if options.quick else None]:
        tokens = torch.randint(VOCAB_SIZE, (batch, 1), device=device)
        results = harness.race(
            {name: partial(decoding, make, tokens) for name, make in models.items()}, device, seconds=3
        )
        report.race(f"{DECODE_STEPS} decoding steps of {batch} sequences, {title}", results)

    refresh = {"posttrain": lambda: partial(refresh_packed, packed, model)}
    report.race(f"Refreshing the packed copy, {title}", harness.race(refresh, device))
    report.table(f"Memory, {title}", memory_rows(model, packed))


if __name__ == "__main__":
    main()
