"""Small random models of real architectures, built from configs."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 128

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    # At the usual 0.02, so small a model all but ignores its context, and a wrong mask or cache goes unseen.
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = {"intermediate_size": 96, "num_key_value_heads": 2}
_ROUTED = {"num_experts_per_tok": 2}
_WINDOWED = {"head_dim": 16, "sliding_window": 8}
_OPTIONS = {
    "llama": _DENSE,
    "qwen3_moe": _DENSE | _ROUTED | {"num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": _DENSE | _ROUTED | {"num_local_experts": 4},
    # As in the released models, the experts are square, so their shapes do not reveal a wrong axis.
    "gpt_oss": _DENSE
    | _ROUTED
    | _WINDOWED
    | {"num_local_experts": 4, "intermediate_size": 64, "max_position_embeddings": 131072},
    "deepseek_v3": _DENSE
    | _ROUTED
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
    "deepseek_v4": _ROUTED
    | {
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 8,
        "index_n_heads": 4,
        "index_head_dim": 32,
        "index_topk": 4,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 3,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "granitemoe": _DENSE
    | _ROUTED
    | {"num_local_experts": 4, "attention_multiplier": 0.25, "logits_scaling": 2.0, "tie_word_embeddings": True},
    "gemma2": _DENSE | _WINDOWED | {"query_pre_attn_scalar": 16},
    "gemma3_text": _DENSE | _WINDOWED | {"query_pre_attn_scalar": 16},
    "qwen3_5_text": _DENSE
    | {
        "head_dim": 32,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": _DENSE | {"block_auto_adjust_ff_dim": False},
    "gpt2": {},
}
# Kinds of layer, repeated to the model's depth, so that two layers already hold each kind.
_CYCLES = {
    "deepseek_v4": {
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    },
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}

ARCHITECTURES = tuple(_OPTIONS)
MOE_ARCHITECTURES = ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "deepseek_v4", "granitemoe")


def tiny_config(architecture, **overrides):
    options = _COMMON | _OPTIONS[architecture] | overrides
    for name, kinds in _CYCLES.get(architecture, {}).items():
        options.setdefault(name, [kinds[layer % len(kinds)] for layer in range(options["num_hidden_layers"])])
    return AutoConfig.for_model(architecture, **options)


def tiny_model(architecture, **overrides):
    """An fp32 causal language model in eval mode. Its weights come from torch's global generator."""
    model = AutoModelForCausalLM.from_config(tiny_config(architecture, **overrides)).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):  # a hash router's table starts by sending every token to expert 0
                tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).topk(tensor.shape[1]).indices)
            elif name.endswith("bias") and tensor.is_floating_point() and not tensor.any():
                tensor.normal_(std=0.1)  # a bias of zero could be dropped unseen
    return model
