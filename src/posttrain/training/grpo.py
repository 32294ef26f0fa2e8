"""GRPO on a micro-batch's samples. Two of its terms are a whole sequence's, of which a rank may hold only a slice."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from posttrain.data import Sample, SampleSlice, whole_sample
from posttrain.losses import GRPOObjective, GRPOOutput, Head, fused_grpo, fused_log_probs
from posttrain.prefetch import to_device
from posttrain.training.policy import trained


def grpo_of_samples(
    hidden: Tensor,
    head: Head,
    samples: Sequence[Sample],
    old: Tensor | None,
    reference: Tensor | None,
    objective: GRPOObjective,
    weight: float,
    context: dist.ProcessGroup | None,
    **options: Any,
) -> GRPOOutput:
    """`fused_grpo` with each sample's metadata "advantage". Of a sample in slices, one rank reports it as masked."""
    token_ids, counts = trained(samples, hidden.device), [sample.trained_tokens for sample in samples]
    totals = [max(1, whole_sample(sample).trained_tokens) for sample in samples]
    advantages = torch.tensor([sample.metadata["advantage"] for sample in samples], dtype=torch.float64)
    weights = [weight * (count / total) for count, total in zip(counts, totals, strict=True)]

    def loss(advantages: Tensor, objective: GRPOObjective) -> GRPOOutput:
        arguments = token_ids, counts, advantages, old, reference, objective
        return fused_grpo(hidden, head, *arguments, sequence_weight=weights, **options)

    if context is None or not isinstance(samples[0], SampleSlice) or old is None or objective.delta is None:
        return loss(advantages, objective)
    # Only a sequence with a negative advantage can be masked, so only those are scored twice.
    sequences = torch.arange(len(samples)).repeat_interleave(torch.tensor(counts))
    tokens = (advantages < 0)[sequences].nonzero().squeeze(1)
    sequences, tokens = (to_device(values, hidden.device) for values in (sequences[tokens], tokens))
    own: dict[str, Any] = {name: value[tokens] if torch.is_tensor(value) else value for name, value in options.items()}
    with torch.no_grad():
        gaps = old[tokens] - fused_log_probs(hidden[tokens], head, token_ids[tokens], **own)
    drift = gaps.new_zeros(len(samples)).index_add_(0, sequences, gaps)
    dist.all_reduce(drift, group=context)
    masked = drift.cpu() / torch.tensor(totals) > objective.delta
    output = loss(advantages.masked_fill(masked, 0), replace(objective, delta=None))
    # Without its advantage, a masked sequence would count as never clipped.
    beyond = masked.to(hidden.device)[sequences] & (gaps.neg().exp() < 1 - objective.clip_low)
    clipped = output.clipped.index_put((tokens,), output.clipped[tokens] | beyond)
    return output._replace(clipped=clipped, masked=(masked & (context.rank() == 0)).to(hidden.device))
