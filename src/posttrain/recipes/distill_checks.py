"""Measurements beside the loss, which show when a run cannot work or has gone wrong."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from posttrain import products
from posttrain.data import Sample
from posttrain.losses import Head
from posttrain.recipes.distill_config import DistillConfig
from posttrain.recipes.distill_inputs import Inputs
from posttrain.teachers import TeacherPool
from posttrain.training.run import Run
from posttrain.training.student import Student
from posttrain.training.world import World

_GAP_TOKENS = 32
_NEXT_TO_NOTHING = 1e-4


def held_out_kl(
    samples: Sequence[Sample], config: DistillConfig, student: Student, pool: TeacherPool, run: Run, world: World
) -> dict[str, float]:
    """By teacher, the mean KL per token over the samples that give it weight. It uses up no other hidden states."""
    names = sorted(config.teachers)
    views = {name: [replace(each, teachers={name: 1.0}) for each in samples if name in each.teachers] for name in names}
    pool.score(view for name in names for view in views[name])

    def total(group: list[Sample]) -> float:
        options = None, config.kl_direction, config.kl_temperature
        return float(pool.kl(student.backbone(group), student.head(), group, *options).per_token.sum())

    results = {}
    for name in names:
        groups = run.passes([views[name]])
        pool.expect(groups)
        kl = 0.0
        for group in groups:
            run.stop.check()
            kl += student.evaluate(partial(total, group))
        kl, tokens = world.sum([kl, sum(view.trained_tokens for view in views[name])])
        if tokens:
            results[f"eval_kl/{name}"] = kl / tokens
    return results


@torch.no_grad()
def logprob_gaps(hidden: Tensor, head: Head, samples: Sequence[Sample], temperature: float, vocab_size: int) -> Tensor:
    """|sampler's - trainer's| log-probability, for a few evenly spaced tokens that the student sampled."""
    if not samples or not temperature:
        return torch.zeros(0)
    token_ids = torch.cat([sample.token_ids[sample.loss_mask] for sample in samples]).long()
    sampled = torch.cat([sample.fields["logprobs"][sample.loss_mask] for sample in samples])
    chosen = (sampled.isfinite() & (token_ids < vocab_size)).nonzero().squeeze(1)
    chosen = chosen[:: max(1, -(-len(chosen) // _GAP_TOKENS))]
    logits = _logits(hidden[chosen.to(hidden.device)], head, vocab_size) / temperature
    trained = logits.log_softmax(1).gather(1, token_ids[chosen, None].to(hidden.device)).squeeze(1)
    return (trained.cpu() - sampled[chosen]).abs()


def unreachable_end_tokens(inputs: Inputs, student: Student) -> list[str]:
    """A warning for each teacher's end token that the student would not sample after a short, finished reply."""
    own = inputs.student.end_ids(inputs.tokenizer)
    foreign = {name: end for name, end in inputs.vocabulary.closing_ids.items() if end is not None and end not in own}
    if not foreign:
        return []
    question = "What is two plus two?"
    try:
        prompt = inputs.encoder([{"role": "user", "content": question}] if inputs.tokenizer.chat_template else question)
        reply = inputs.encoder.completion("Two plus two is four.")
    except ValueError:  # a tokenizer or a template that is not made for such text
        prompt, reply = inputs.prompts[0].token_ids.tolist(), []
    ids = [each for each in (*prompt, *reply) if each < inputs.vocabulary.size]
    sample = Sample.from_completion("probe", ids, [0])
    logits = student.evaluate(lambda: _logits(student.backbone([sample]), student.head(), inputs.vocabulary.size))
    probabilities = logits.softmax(1)[0].tolist()
    return [
        f"warning: the student gives {inputs.tokenizer.convert_ids_to_tokens(end)}, the end token of teacher {name!r}, "
        f"a probability of {probabilities[end]:.0e} after a finished reply. The reverse KL cannot teach a token that "
        "is never sampled; if the student should learn to end with it, begin with --teacher-warmup-steps."
        for name, end in foreign.items()
        if probabilities[end] < _NEXT_TO_NOTHING
    ]


def _logits(hidden: Tensor, head: Head, vocab_size: int) -> Tensor:
    """In fp32, whatever the compute dtype."""
    weight = head.weight.detach()[:vocab_size].to(hidden.dtype)
    logits = hidden.new_empty(len(hidden), vocab_size, dtype=torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        products.project(hidden, weight, logits)
    return head.finish(logits if head.bias is None else logits + head.bias[:vocab_size])
