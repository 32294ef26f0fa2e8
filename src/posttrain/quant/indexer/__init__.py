"""The sparse-attention indexer in MXFP4: rotation, packed keys, bf16 scores, top-k, and the loss that trains it."""

from posttrain.quant.indexer.deepseek_v4 import attach_indexer, detach_indexer, indexer_loss
from posttrain.quant.indexer.keys import KeyCache, hadamard, pack_keys
from posttrain.quant.indexer.scores import attention_kl, index_scores, select_keys
from posttrain.quant.indexer.topk import top_k

__all__ = [
    "KeyCache",
    "attach_indexer",
    "attention_kl",
    "detach_indexer",
    "hadamard",
    "index_scores",
    "indexer_loss",
    "pack_keys",
    "select_keys",
    "top_k",
]
