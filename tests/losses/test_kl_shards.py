import itertools
import math
import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from posttrain.losses import Head
from tests.losses.oracle import Answer, Problem, assert_accurate, random_problem
from tests.ranks import on_ranks

BOUNDS = [0, 200, 330, 500]


def problems():
    torch.manual_seed(0)
    for direction, teachers, noise in itertools.product(["reverse", "forward"], [1, 3], [None, 0.05]):
        yield random_problem(5, 16, 500, teachers, noise=noise, direction=direction, vocab_size=490)
        awkward = random_problem(5, 16, 500, teachers, torch.bfloat16, bias=True, direction=direction, temperature=0.7)
        awkward.targets[0] = replace(awkward.targets[0], weight=torch.tensor([1, 0, 2, 0, 1.0]))
        if noise:
            awkward.head = replace(awkward.head, scale=2.0, softcap=9.0)
            awkward.head.bias[7] = 12.0
        else:  # nobody has any mass in the second shard
            for side in (awkward, *awkward.targets):
                side.head.bias[150:330] = -math.inf
        yield awkward


def solve_padded_shards(rank):
    torch.manual_seed(0)
    problem = random_problem(4, 8, 64, vocab_size=50)
    (teacher,) = problem.targets

    def solve(teacher_bounds, vocab_size):
        rows, teacher_rows = (slice(*bounds[rank : rank + 2]) for bounds in ([0, 28, 56], teacher_bounds))
        targets = [replace(teacher, head=Head(teacher.head.weight[teacher_rows]))]
        shard = Problem(problem.hidden, Head(problem.head.weight[rows]), targets)
        return shard.fused(group=dist.group.WORLD, vocab_size=vocab_size)

    for bounds, vocab_size in [([0, 28, 64], None), ([0, 32, 64], 50)]:
        with pytest.raises(ValueError, match=r"targets\[0\].head has shards"):
            solve(bounds, vocab_size)
    torch.testing.assert_close(solve([0, 28, 64], 50).loss.double(), problem.plain().loss, rtol=1e-5, atol=0)


def test_shards_may_differ_only_in_padding_and_every_rank_is_told():
    on_ranks(2, solve_padded_shards)


def solve_own_shard(rank, backend):
    os.environ["POSTTRAIN_BACKEND"] = backend
    rows = slice(BOUNDS[rank], BOUNDS[rank + 1])

    def shard(head):
        return Head(head.weight[rows], None if head.bias is None else head.bias[rows], head.scale, head.softcap)

    return [
        Problem(
            each.hidden, shard(each.head), [replace(t, head=shard(t.head)) for t in each.targets], each.options
        ).fused(group=dist.group.WORLD, workspace_bytes=16_000)
        for each in problems()
    ]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_three_shards_give_the_whole_answer(backend):
    if backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter")
    for problem, *answers in zip(problems(), *on_ranks(3, solve_own_shard, backend), strict=True):
        first = answers[0]
        assert all(
            torch.equal(each.per_token, first.per_token) and torch.equal(each.grads[0], first.grads[0])
            for each in answers
        )
        head_grads = [torch.cat(parts) for parts in zip(*(each.grads[1:] for each in answers), strict=True)]
        assert_accurate(problem, Answer(*first[:3], [first.grads[0], *head_grads]))
