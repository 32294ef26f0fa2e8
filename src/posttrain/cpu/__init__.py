"""What exists only to make fp32 models fast on a CPU. None of it touches a tensor of another device or dtype."""

from torch import nn

from posttrain.cpu.linear import decoding_forwards, speed_up_linears
from posttrain.cpu.norms import speed_up_norms

__all__ = ["decoding_forwards", "speed_up"]


def speed_up(model: nn.Module) -> None:
    """In place and for good, for a model of our own. It still trains, and its weights may be replaced."""
    speed_up_linears(model)
    speed_up_norms(model)
