"""The indexer by its definition, from parts that share nothing with the product."""

import ml_dtypes
import torch


def sylvester(width):
    signs = [[(-1) ** (row & column).bit_count() for column in range(width)] for row in range(width)]
    return torch.tensor(signs, dtype=torch.float64) / width**0.5


def rotated_and_rounded(x):
    """float64, with a straight-through gradient."""
    rotated = x.cpu().double() @ sylvester(x.shape[-1])
    tiles = rotated.detach().to(x.dtype).double().unflatten(-1, (-1, 32))
    scale = (tiles.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 6).log2().ceil().exp2()
    grid = torch.from_numpy((tiles / scale).numpy().astype(ml_dtypes.float4_e2m1fn).astype(float))
    return (grid * scale).flatten(-2) + (rotated - rotated.detach())


def plain_scores(queries, keys, weights, visible=None):
    dots = torch.einsum("bshd,btd->bsht", rotated_and_rounded(queries), rotated_and_rounded(keys))
    scores = (dots.relu() * weights.cpu().double()[..., None]).sum(2)
    if visible is None:
        return scores
    return scores.masked_fill(torch.arange(keys.shape[1]) >= visible.cpu()[..., None], -torch.inf)


def sorted_top_k(scores, k):
    """A stable sort keeps equal scores in the order of their columns, and puts NaN first."""
    width = scores.shape[-1]
    values, columns = scores.detach().cpu().double().sort(dim=-1, descending=True, stable=True)
    columns = columns[..., :k].masked_fill(values[..., :k] == -torch.inf, width).sort(-1).values
    return torch.nn.functional.pad(columns.masked_fill(columns == width, -1), (0, k - columns.shape[-1]), value=-1)


def random_inputs(batch, count, key_count, heads, dim, dtype=torch.float32, device="cpu"):
    """Queries, keys and head weights."""
    shapes = (batch, count, heads, dim), (batch, key_count, dim), (batch, count, heads)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]
