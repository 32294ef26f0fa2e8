"""Metrics that several recipes report."""

from collections.abc import Sequence


def length_metrics(lengths: Sequence[int], truncated: int) -> dict[str, float]:
    return {
        "length_mean": sum(lengths) / len(lengths),
        "length_max": max(lengths),
        "truncated": truncated,
        "truncated_share": truncated / len(lengths),
    }
