"""What the loss kernels and their torch counterparts take. Imports no Triton."""

from typing import NamedTuple

from torch import Tensor

# Stands in for -inf: its exponential is exactly zero, zero times it is not NaN, and scaling it never rounds.
BANNED = -(2.0**66)

# Rows of a logit buffer are this many elements apart, or a multiple, so that every load is a vector load.
ROW_ALIGNMENT = 16

# A 16-bit gradient buffer's entries stay below twice this, and so inside fp16.
GRAD_RANGE = 2.0**13


class Logits(NamedTuple):
    """Stands for `softcap(scale * (products + bias)) / temperature`, which the built-in losses never write out."""

    products: Tensor  # [n, V], fp32 or wider
    bias: Tensor | None = None  # [V], the same dtype, no lower than BANNED
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def rows(self, rows: slice) -> "Logits":
        return self._replace(products=self.products[rows])

    def write_out(self) -> Tensor:
        linear = self.products if self.bias is None else self.products + self.bias
        if self.softcap is None:
            return linear * (self.scale / self.temperature)
        return (linear * (self.scale / self.softcap)).tanh() * (self.softcap / self.temperature)


class RowResults(NamedTuple):
    """One value for each row of a chunk. The logits' gradient is the gradient buffer times `grad_scale`."""

    loss: Tensor
    entropy: Tensor
    grad_scale: Tensor
    student_lse: Tensor  # the log-sum-exp of the logits
    teacher_lse: Tensor  # for a mix of probabilities, the log of their sum; undefined for a mix of logits


class Others(NamedTuple):
    """One value for each row of a chunk: the softmax over all logits but the chosen one."""

    own: Tensor  # the chosen logit
    peak: Tensor
    total: Tensor  # the sum of exp(logit - peak)
    entropy: Tensor
