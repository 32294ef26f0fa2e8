"""Losses over the whole vocabulary, computed from hidden states and heads without holding the logits."""

from posttrain.losses.head import Head, Target
from posttrain.losses.kl import KLOutput, fused_kl, fused_kl_in_rounds
from posttrain.losses.workspace import release_workspace

__all__ = ["Head", "KLOutput", "Target", "fused_kl", "fused_kl_in_rounds", "release_workspace"]
