"""A training pass of real-size layers: its elementwise bytes, counted on a CPU, or its share of a GPU's peak."""

import copy
from collections import Counter
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.scheduler import Scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import harness
from benchmarks.random_models import QWEN3_8B, random_model, toy
from posttrain import internals
from posttrain.models import fusion
from posttrain.models.attention.interface import packed_hidden_states
from posttrain.models.attention.packed import Segments
from posttrain.models.training import checkpoint_layer

TOKENS = 10_700  # the reference job's mean sample
PEAK_TFLOPS = {"H100": 989, "H200": 989, "A100": 312, "B200": 2250}  # dense bf16, from NVIDIA's data sheets
_NOT_ELEMENTWISE = ("mm", "addmm", "_flash_attention", "empty", "new_empty", "_unsafe_view")


def layers(shape, count, device, fused):
    model = random_model(shape | {"num_hidden_layers": count, "vocab_size": 8}, device)
    if fused:
        fusion.fuse_layers(model)
    for layer in model.model.layers:
        checkpoint_layer(layer)
    return model


def train(model, tokens):
    hidden = packed_hidden_states(
        model, torch.zeros(tokens, dtype=torch.long, device=model.device), Segments([tokens], model.device)
    )
    hidden.backward(hidden.detach())
    model.zero_grad()


class Traffic(TorchDispatchMode):
    """What operators read and write, apart from matmuls and attention."""

    def __init__(self):
        super().__init__()
        self.totals, self.is_paused = Counter(), False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is internals.ITEM_OP:  # whether the row is one sample
            return True
        result = function(*args, **kwargs or {})
        if not (self.is_paused or function.is_view or function.__name__.startswith(_NOT_ELEMENTWISE)):
            tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
            sizes = (min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
            self.totals.update(bytes=sum(sizes), kernels=1)
        return result


class Compiled(torch.autograd.Function):
    """Stands for one call of a compiled function, and notes how often its two passes run."""

    @staticmethod
    def forward(ctx, traffic, note, call, *tensors):
        ctx.traffic, ctx.note = traffic, note
        ctx.save_for_backward(*tensors)
        note(0)
        with patch.object(traffic, "is_paused", True):
            return call()

    @staticmethod
    def backward(ctx, *_):
        ctx.note(1)
        return None, None, None, *map(torch.empty_like, ctx.saved_tensors)


def inductor_traffic(function, arguments):
    """Of the forward and the backward pass, by inductor's own count for the kernels that it would make for a CPU."""
    passes = []

    def count(scheduler):
        passes.append(Counter(bytes=sum(node.get_read_write_buffers_sizes() for node in scheduler.nodes)))
        passes[-1]["kernels"] = len(scheduler.nodes)
        raise InterruptedError("no code is needed")

    def lower(graph, inputs, **options):
        with patch.object(Scheduler, "codegen", count), suppress(Exception):
            compile_fx_inner(graph, inputs, **options)
        return make_boxed_func(graph)

    def on_host(tensor):
        made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        return made.zero_().requires_grad_(tensor.requires_grad)

    arguments = tree_map_only(torch.Tensor, on_host, arguments)
    arguments = tree_map_only(torch.nn.Module, lambda module: copy.deepcopy(module).to_empty(device="cpu"), arguments)
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        outputs = tree_leaves(torch.compile(function, backend=partial(compile_fx, inner_compile=lower))(*arguments))
        torch.autograd.backward(outputs, [output.detach() for output in outputs])
    assert len(passes) == 2
    return passes


def layer_traffic(shape=QWEN3_8B, tokens=TOKENS, fused=True):
    """Elementwise bytes and kernels of one checkpointed layer's forward and backward pass, on CUDA's path.

    The real code runs on meta tensors, with two layers and with one, so that what surrounds them drops out.
    """
    calls, uses, totals = {}, Counter(), Counter()
    for count, sign in ((2, 1), (1, -1)):
        model, traffic = layers(shape, count, torch.device("meta"), fused), Traffic()

        def call_compiled(function, *arguments, traffic=traffic, sign=sign):
            tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
            calls[key := (function, *(tensor.shape for tensor in tensors))] = function, arguments
            trained = [tensor for tensor in tensors if tensor.requires_grad]
            note = lambda index: uses.update({(key, index): sign})  # noqa: E731
            return Compiled.apply(traffic, note, partial(function, *arguments), *trained)

        with (
            patch.object(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta), create=True),
            patch.object(torch.cuda, "get_device_capability", lambda _: (9, 0)),
            patch.object(internals, "call_compiled", call_compiled),
            traffic,
        ):
            train(model, tokens)
        totals.update({name: sign * value for name, value in traffic.totals.items()})
    for key, call in calls.items():
        for index, counts in enumerate(inductor_traffic(*call)):
            totals.update({name: uses[key, index] * value for name, value in counts.items()})
    return totals


def model_flops(shape, count, tokens):
    """Of a forward and a backward pass with causal attention. Recomputation does not count."""
    width, queries = shape["hidden_size"], shape["num_attention_heads"] * shape["head_dim"]
    weights = width * (
        2 * queries + 2 * shape["num_key_value_heads"] * shape["head_dim"] + 3 * shape["intermediate_size"]
    )
    return count * 6 * tokens * (weights + tokens * queries)


def main():
    options = harness.parser(__doc__, toy=True).parse_args()
    report, device = harness.Report(options), options.device
    if device.type != "cuda" and not options.toy:
        counts = {"eager": layer_traffic(fused=False), "posttrain": layer_traffic()}
        rows = [{"layer": name, "GB": own["bytes"] / 1e9, "kernels": own["kernels"]} for name, own in counts.items()]
        return report.table(f"Elementwise traffic of a checkpointed Qwen3-8B layer, {TOKENS} tokens, counted", rows)
    shape, count, tokens = (toy(QWEN3_8B), 1, 32) if options.toy else (QWEN3_8B, 4, TOKENS)

    def prepare(fused):
        return partial(train, layers(shape, count, device, fused), tokens)

    results = harness.race({"posttrain": partial(prepare, True), "eager": partial(prepare, False)}, device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    peak, flops = (
        next((PEAK_TFLOPS[card] for card in PEAK_TFLOPS if card in name), 0),
        model_flops(shape, count, tokens),
    )
    columns = {"TFLOP/s": lambda result: flops / result.seconds / 1e12}
    columns["share of peak"] = lambda result: flops / result.seconds / 1e12 / peak if peak else None
    report.race(f"A training pass of {count} checkpointed layers, {tokens} tokens", results, **columns)


if __name__ == "__main__":
    main()
