"""Small random models of real architectures, built from configs."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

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
ARCHITECTURES = tuple(_OPTIONS)  # between them they have every trait that needs code of its own

_HEADS = _DENSE | {"head_dim": 16}
_MOE = _HEADS | _ROUTED | {"num_experts": 4, "moe_intermediate_size": 32}
_GROUPED_MOE = _HEADS | _ROUTED | {"n_routed_experts": 4, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
_SHARED = {"shared_expert_intermediate_size": 32}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_OPTIONS |= dict.fromkeys(["mistral", "qwen2", "qwen3", "gemma", "glm4", "seed_oss", "ernie4_5", "cohere2"], _HEADS)
_OPTIONS |= dict.fromkeys(["phi", "phi3", "olmo2", "olmo3", "granite", "smollm3", "starcoder2", "exaone4"], _DENSE)
_OPTIONS |= {
    "ministral3": _HEADS | {"max_position_embeddings": 262144},
    "gpt_neox": {"intermediate_size": 96},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.15},
    "bloom": {},
    "falcon": {},
    "qwen2_moe": _MOE | _SHARED,
    "qwen3_next": _OPTIONS["qwen3_5_text"] | _MOE | _SHARED,
    "qwen3_5_moe_text": _MOE | _SHARED | _OPTIONS["qwen3_5_text"],
    "olmoe": _DENSE | _ROUTED | {"num_experts": 4},
    "phimoe": _OPTIONS["mixtral"],
    "minimax_m2": _OPTIONS["mixtral"] | _HEADS,
    "glm4_moe": _GROUPED_MOE,
    "deepseek_v2": _OPTIONS["deepseek_v3"],
    "llama4_text": _OPTIONS["mixtral"] | _HEADS | {"intermediate_size_mlp": 96},
    "gemma4_text": _DENSE
    | _WINDOWED
    | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 8}
    | {"pad_token_id": 0, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "mamba": {"state_size": 8},
    "mamba2": {"state_size": 8, "num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "jamba": _DENSE | _ROUTED | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "falcon_h1": _DENSE | _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _OPTIONS["mixtral"] | _MAMBA | {"shared_intermediate_size": 32},
    "nemotron_h": _GROUPED_MOE
    | {"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": 3}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8}
    | {"moe_shared_expert_intermediate_size": 32},
    "qwen2_5_vl_text": _DENSE | _MROPE,
    "qwen3_vl_text": _HEADS | _MROPE,
    "qwen3_vl_moe_text": _MOE | _MROPE | {"moe_intermediate_size": 96},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
# Multimodal wrappers: the architecture of the text side, and the vision tower's config.
_WRAPPERS = {
    "gemma3": ("gemma3_text", _TOWER),
    "gemma4": ("gemma4_text", _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}),
    "llama4": (
        "llama4_text",
        _TOWER | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "llava": ("llama", _TOWER),
    "mistral3": ("mistral", _TOWER | {"head_dim": 16}),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_TOWER),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _QWEN_TOWER),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "smolvlm": ("llama", _TOWER),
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
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
}

WRAPPERS = tuple(_WRAPPERS)
PUBLISHED_ARCHITECTURES = (*(name for name in _OPTIONS if not name.endswith("_text")), "gemma3_text", *WRAPPERS)
MOE_ARCHITECTURES = ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "deepseek_v4", "granitemoe")


def tiny_config(architecture, **overrides):
    if architecture in _WRAPPERS:
        text, tower = _WRAPPERS[architecture]
        text_config = tiny_config(text, **overrides).to_dict()
        tied = {key: overrides[key] for key in overrides.keys() & {"tie_word_embeddings"}}
        return AutoConfig.for_model(architecture, text_config=text_config, vision_config=dict(tower), **tied)
    options = _COMMON | _OPTIONS[architecture] | overrides
    for name, kinds in _CYCLES.get(architecture, {}).items():
        options.setdefault(name, [kinds[layer % len(kinds)] for layer in range(options["num_hidden_layers"])])
    return AutoConfig.for_model(architecture, **options)


def tiny_model(architecture, **overrides):
    """An fp32 model of the class that is published, in eval mode. Its weights come from torch's global generator."""
    family = AutoModelForMultimodalLM if architecture in _WRAPPERS else AutoModelForCausalLM
    model = family.from_config(tiny_config(architecture, **overrides)).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):  # a hash router's table starts by sending every token to expert 0
                tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).topk(tensor.shape[1]).indices)
            elif name.endswith("bias") and tensor.is_floating_point() and not tensor.any():
                tensor.normal_(std=0.1)  # a bias of zero could be dropped unseen
    return model
