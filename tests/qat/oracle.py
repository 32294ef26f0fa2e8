"""What QAT should compute: a plain model whose weights ml_dtypes has rounded."""

from copy import deepcopy

import ml_dtypes
import numpy as np
import torch

TOKENS = torch.randint(3, 128, (2, 12), generator=torch.Generator().manual_seed(0))


def rounded(weight, dim=-1, scale_rule="rceil"):
    rows = weight.detach().movedim(dim, -1).cpu().double()
    tiles = rows.reshape(-1, 32).numpy()
    peak = np.abs(tiles).max(axis=1, keepdims=True)
    scale = 2.0 ** {"rceil": np.ceil(np.log2(peak / 6)), "floor": np.floor(np.log2(peak)) - 2}[scale_rule]
    values = (tiles / scale).clip(-6, 6).astype(np.float32).astype(ml_dtypes.float4_e2m1fn).astype(np.float64) * scale
    return torch.from_numpy(values).view(rows.shape).movedim(-1, dim).to(weight).contiguous()


def rounded_model(model, linears=(), scale_rule="rceil"):
    """A copy of a model without QAT. Its experts are rounded, and so are the linear layers with these names."""
    model = deepcopy(model)
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parameter.data = rounded(parameter, 1 if model.config.model_type == "gpt_oss" else 2, scale_rule)
        elif name.removesuffix(".weight") in linears:
            parameter.data = rounded(parameter, 1, scale_rule)
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device), use_cache=False).logits


def gradients(model):
    model.zero_grad()
    tokens = TOKENS.to(model.device)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected):
    """Up to the order of fp32 sums. Leaving a tiny model's experts unrounded moves its logits by over 0.1."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def dense_state(model):
    """The state dict, with packed weights decoded into the shapes and the names that a dense model has."""
    state = model.state_dict()
    for key in [key for key in state if key.endswith("_codes")]:
        name = key.removesuffix("_codes")
        codes, scales = state.pop(key).cpu().numpy(), state.pop(f"{name}_scales").cpu().numpy()
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, 32)
        values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2.0 ** (scales[..., None] - 127.0)
        weight = torch.from_numpy(values).flatten(-2).to(model.device, model.get_input_embeddings().weight.dtype)
        state[name] = weight.mT if weight.ndim == 3 and model.config.model_type == "gpt_oss" else weight
    return state
