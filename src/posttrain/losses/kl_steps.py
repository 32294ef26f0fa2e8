"""The row steps as the chunk loop calls them: in the device's backend, on whole heads or on shards of them."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from posttrain.losses import kl_rows
from posttrain.losses.shards import gather
from posttrain_kernels.logits import Logits, RowResults

# A shard's share of a teacher never quite reaches zero, so that the shard's own distribution stays defined.
_LEAST_MASS = 1e-30


def choose_backend(triton: bool) -> ModuleType:
    if triton:
        from posttrain_kernels import kl

        return kl
    return kl_rows


@dataclass
class RowSteps:
    backend: ModuleType
    reverse: bool

    def mix(self, teacher: Logits, mix: Tensor, mix_rows: Tensor | None, shares: Tensor, overwrite: bool) -> Tensor:
        return self.backend.mix_teacher(teacher, mix, mix_rows, shares, reverse=self.reverse, overwrite=overwrite)

    def score(
        self, student: Logits, teacher: Logits, offsets: Tensor | None, weight: Tensor, grad: Tensor | None
    ) -> RowResults:
        """With `offsets`, the sum of what `mix` returned, the teacher is a mix."""
        results = self.backend.kl_rows(student, teacher, weight, grad, reverse=self.reverse, mixed=offsets is not None)
        return results if offsets is None else results._replace(loss=results.loss + offsets)


@dataclass
class ShardedSteps(RowSteps):
    """Each rank runs the ordinary steps on its shard, as if that were the whole vocabulary.

    The KL's chain rule joins the results from a few numbers per token, so no logit crosses the network.
    """

    group: ProcessGroup

    def mix(self, teacher: Logits, mix: Tensor, mix_rows: Tensor | None, shares: Tensor, overwrite: bool) -> Tensor:
        lse = super().score(teacher, teacher, None, shares, None).teacher_lse
        log_mass = gather(lse, self.group).log_softmax(0)[self.group.rank()]
        if self.reverse:
            return super().mix(teacher, mix, mix_rows, shares, overwrite) - shares * log_mass
        mass = log_mass.exp()
        return (
            super().mix(teacher, mix, mix_rows, (shares * mass).clamp(min=_LEAST_MASS), overwrite)
            + shares * mass * log_mass
        )

    def score(
        self, student: Logits, teacher: Logits, offsets: Tensor | None, weight: Tensor, grad: Tensor | None
    ) -> RowResults:
        options = {"reverse": self.reverse, "mixed": offsets is not None}
        own: RowResults = self.backend.kl_rows(student, teacher, weight, None, **options)
        columns = own.loss, own.entropy, own.student_lse, own.teacher_lse, weight * 0 if offsets is None else offsets
        losses, entropies, s_lse, t_lse, all_offsets = gather(torch.stack(columns), self.group).unbind(1)
        # By shard and token: the student's and the teacher's mass in the shard.
        log_s, log_t = s_lse.log_softmax(0), t_lse.log_softmax(0)
        s_mass, t_mass = log_s.exp(), log_t.exp()
        gap = log_s - log_t if offsets is None else log_s
        rank = self.group.rank()
        if self.reverse:
            parts = losses + gap + all_offsets
            loss = (s_mass * parts).sum(0)
            share, tilt = s_mass[rank], s_mass[rank] * (parts[rank] - loss)
        else:
            loss = (t_mass * (losses - gap) + all_offsets).sum(0)
            share, tilt = t_mass[rank], s_mass[rank] - t_mass[rank]
        if grad is not None:
            own = self.backend.kl_rows(student, teacher, weight * share, grad, tilt=weight * tilt, **options)
        return own._replace(loss=loss, entropy=(s_mass * (entropies - log_s)).sum(0))
