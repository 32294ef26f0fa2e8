"""The fused losses inside other libraries' trainers."""

from posttrain.integrations.trainers import use_fused_loss

__all__ = ["use_fused_loss"]
