"""Measurements beside the loss, which show when a run cannot work or has gone wrong."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from posttrain.data import Sample
from posttrain.losses import Head, fused_log_probs
from posttrain.recipes.distill_config import DistillConfig
from posttrain.recipes.distill_inputs import DistillInputs
from posttrain.teachers import TeacherPool
from posttrain.training.run import Run
from posttrain.training.student import Student, trained

_GAP_TOKENS = 32
_NEXT_TO_NOTHING = 1e-4


def held_out_kl(samples: Sequence[Sample], config: DistillConfig, pool: TeacherPool, run: Run) -> dict[str, float]:
    """By teacher, the mean KL per token over the samples that give it weight. It uses up no other hidden states."""
    names, student = sorted(config.teachers), run.student
    views = {name: [replace(each, teachers={name: 1.0}) for each in samples if name in each.teachers] for name in names}
    pool.score(view for name in names for view in views[name])

    def total(group: list[Sample]) -> float:
        options = None, config.kl_direction, config.kl_temperature
        return float(pool.kl(student.backbone(group), student.head(), group, *options).per_token.sum())

    results = {}
    for name in names:
        groups = run.passes([views[name]])
        pool.expect(groups)
        kl, tokens = run.world.sum([run.total(groups, total), sum(view.trained_tokens for view in views[name])])
        if tokens:
            results[f"eval_kl/{name}"] = kl / tokens
    return results


@torch.no_grad()
def logprob_gaps(hidden: Tensor, head: Head, samples: Sequence[Sample], temperature: float, vocab_size: int) -> Tensor:
    """|sampler's - trainer's| log-probability, for a few evenly spaced tokens that the student sampled."""
    if not samples or not temperature:
        return torch.zeros(0)
    host = torch.device("cpu")
    token_ids, sampled = trained(samples, host), trained(samples, host, "logprobs")
    chosen = (sampled.isfinite() & (token_ids < vocab_size)).nonzero().squeeze(1)
    chosen = chosen[:: max(1, -(-len(chosen) // _GAP_TOKENS))]
    rows, token_ids = hidden[chosen.to(hidden.device)], token_ids[chosen].to(hidden.device)
    return (fused_log_probs(rows, head, token_ids, temperature, vocab_size=vocab_size).cpu() - sampled[chosen]).abs()


def unreachable_end_tokens(inputs: DistillInputs, student: Student) -> list[str]:
    """A warning for each teacher's end token that the student would not sample after a short, finished reply."""
    own = inputs.student.end_ids(inputs.tokenizer)
    foreign = {name: end for name, end in inputs.vocabulary.closing_ids.items() if end is not None and end not in own}
    if not foreign:
        return []
    question = "What is two plus two?"
    try:
        prompt = inputs.chat.prompt(
            [{"role": "user", "content": question}] if inputs.tokenizer.chat_template else question
        )
        reply = inputs.chat.completion("Two plus two is four.")
    except ValueError:  # a tokenizer or a template that is not made for such text
        prompt, reply = inputs.items[0].token_ids.tolist(), []
    ids = [each for each in (*prompt, *reply) if each < inputs.vocabulary.size]
    probe = [Sample.from_completion("probe", ids, [0])]

    def measure() -> list[float]:
        hidden = student.backbone(probe)
        ends = torch.tensor(list(foreign.values()), device=hidden.device)
        rows = hidden.expand(len(ends), -1)
        return fused_log_probs(rows, student.head(), ends, vocab_size=inputs.vocabulary.size).exp().tolist()

    return [
        f"the student gives {inputs.tokenizer.convert_ids_to_tokens(end)}, the end token of teacher {name!r}, "
        f"a probability of {probability:.0e} after a finished reply. The reverse KL cannot teach a token that "
        "is never sampled; if the student should learn to end with it, begin with --teacher-warmup-steps."
        for (name, end), probability in zip(foreign.items(), student.evaluate(measure), strict=True)
        if probability < _NEXT_TO_NOTHING
    ]
