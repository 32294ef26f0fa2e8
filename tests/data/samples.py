"""Samples for tests, and the ones in the stored fixture."""

import torch

from posttrain.data import Sample


def random_samples(lengths, prefix="s", vocab_size=128, **rest):
    samples = []
    for index, length in enumerate(lengths):
        mask = torch.rand(length) < 0.7
        mask[0] = False
        samples.append(
            Sample(f"{prefix}{index}", torch.randint(vocab_size, (length,), dtype=torch.int32), mask, **rest)
        )
    return samples


def grouped(system=10, prompts=(9, 30), completions=(3, 12, 50)):
    """Interleaved groups under one system prompt. Each prompt and completion begins with a token of its own."""

    def text(first, length):
        return [first, *torch.randint(128, (length - 1,)).tolist()]

    start = text(1, system)
    prompts = [start + text(index, length) for index, length in enumerate(prompts)]
    return [
        Sample.from_completion(f"{group}/{index}", prompt, text(index, length))
        for index, length in enumerate(completions)
        for group, prompt in enumerate(prompts)
    ]


def with_fields(samples):
    for sample in samples:
        fields = {"logprobs": torch.randn(len(sample)), "hidden": torch.randn(len(sample), 3).bfloat16()}
        yield Sample(sample.id, sample.token_ids, sample.loss_mask, fields)


def version_1_samples():
    """What tests/data/store_v1 holds. Neither may ever change."""
    fields = {
        "logprobs": torch.tensor([0.0, 0.0, -0.5, -1.25]),
        "hidden": torch.arange(12).view(4, 3).bfloat16() / 4,
        "routing": torch.arange(16, dtype=torch.uint8).view(4, 2, 2),
    }
    rest = {"teachers": {"code": 0.25, "math": 0.75}, "group": "p", "policy_version": 3}
    return [
        Sample.from_completion("a", [5, 6], [7, 8], fields=fields, reward=1.0, metadata={"level": 2}, **rest),
        Sample.from_completion("b", [5, 6, 9], [150_000], fields=fields, reward=-0.5, **rest),
        Sample.from_completion("ü", [1], [2, 3], metadata={"level": 7, "tags": ["007", None]}),
    ]


def assert_same(actual, expected):
    assert [sample.id for sample in actual] == [sample.id for sample in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        for name in ("teachers", "group", "reward", "policy_version", "metadata"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert ours.token_ids.tolist() == theirs.token_ids.tolist()
        assert ours.loss_mask.tolist() == theirs.loss_mask.tolist()
        assert ours.fields.keys() == theirs.fields.keys()
        for name, tensor in theirs.fields.items():
            assert (ours.fields[name].dtype, ours.fields[name].shape) == (tensor.dtype, tensor.shape)
            assert ours.fields[name].tolist() == tensor.tolist()
