import numpy as np
import pytest
import torch

from posttrain.rollout import Request, Rollout, to_sample


def turn(prompt, completion, version=0, support=None, routed=None):
    """A position's one expert is `routed` plus the position."""
    fields, prompt_fields = {} if support is None else {"support": np.array(support)}, {}
    if routed is not None:
        experts = (routed + np.arange(len(prompt) + len(completion) - 1)).reshape(-1, 1, 1)
        prompt_fields["routing"], fields["routing"] = np.split(experts, [len(prompt) - 1])
    logprobs, versions = [-token / 4 for token in completion], [version] * len(completion)
    return Rollout(Request("r", prompt), completion, logprobs, versions, "stop", fields, prompt_fields)


def test_only_sampled_tokens_are_trained():
    turns = [turn([1, 2], [3, 4], 5), turn([1, 2, 3, 4, 5], [6], 6)]
    sample = to_sample("a", turns, reward=1.0, fields={"own": torch.ones(6)})
    assert sample.token_ids.tolist() == [1, 2, 3, 4, 5, 6]
    assert sample.loss_mask.tolist() == [False, False, True, True, False, True]
    assert sample.fields["logprobs"].tolist() == [0, 0, -0.75, -1, 0, -1.5]
    assert (set(sample.fields), sample.reward, sample.policy_version) == ({"logprobs", "own"}, 1.0, 5)


def test_fields_line_up_with_tokens_and_the_earlier_turn_wins():
    first = turn([1, 2], [3, 4], support=[[3, 9], [4, -1]], routed=10)
    fields = to_sample("a", [first, turn([1, 2, 3, 4, 5], [6], support=[[6, 7, 8]], routed=20)]).fields
    none = [-1] * 3
    assert fields["support"].tolist() == [none, none, [3, 9, -1], [4, -1, -1], none, [6, 7, 8]]
    assert fields["routing"].flatten().tolist() == [10, 11, 12, 23, 24, -1]
    assert (fields["support"].dtype, fields["logprobs"].dtype) == (torch.int32, torch.float32)


@pytest.mark.parametrize(("prompt", "place"), [([1, 2, 9, 4], 2), ([1, 2], 2), ([0, 2, 3], 0)])
def test_a_turn_must_extend_the_one_before(prompt, place):
    with pytest.raises(ValueError, match=f"part at token {place}"):
        to_sample("a", [turn([1, 2], [3]), turn(prompt, [5])])


def test_a_sample_needs_a_turn():
    with pytest.raises(ValueError, match="one or more"):
        to_sample("a", [])
