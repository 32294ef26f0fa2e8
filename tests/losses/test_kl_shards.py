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
