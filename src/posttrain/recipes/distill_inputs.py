"""A distillation run's prompts, with what each teacher reads and weighs."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from posttrain.data import Sample
from posttrain.recipes.distill_config import DistillConfig
from posttrain.recipes.distill_weights import check_weights, teachers_of
from posttrain.rollout import Rollout, to_sample
from posttrain.training.cells import at_place, text_or_messages, with_completion, with_system
from posttrain.training.prompt_inputs import Prompt, PromptInputs
from posttrain.training.prompts import PromptRow


@dataclass(frozen=True, eq=False)
class TaughtPrompt(Prompt):
    teachers: Mapping[str, float]  # all above zero
    teacher_ids: Mapping[str, np.ndarray]  # for the teachers that have a system prompt
    completion_ids: np.ndarray | None  # for the warm-up, with an end token
    before_completion: np.ndarray  # the prompt's tokens, without its last ones if a token spans the two texts

    def content(self) -> list[Any]:
        completion = None if self.completion_ids is None else self.completion_ids.tolist()
        return [*super().content(), sorted(self.teachers.items()), completion]


class DistillInputs(PromptInputs[TaughtPrompt]):
    _config: DistillConfig

    def __init__(self, config: DistillConfig) -> None:
        with at_place("teacher_weights"):
            given = config.teacher_weights or dict.fromkeys(config.teachers, 1 / len(config.teachers))
            self._weights = dict.fromkeys(config.teachers, 0.0) | check_weights(given, config.teachers)
        super().__init__(config, config.teachers)
        self._contexts = {name: teacher.context_length for name, teacher in self.frozen.items()}
        self._encode_rows()

    def sample(self, name: str, number: int, turns: Sequence[Rollout]) -> Sample:
        return to_sample(name, turns, **self._labels(number, turns[-1].token_ids))

    def given_sample(self, name: str, number: int, completion: Sequence[int]) -> Sample:
        """Of tokens that the student did not draw, whose log-probabilities are NaN."""
        prompt = self.items[number].before_completion.tolist()
        fields = {"logprobs": torch.tensor([0.0] * len(prompt) + [torch.nan] * len(completion))}
        return Sample.from_completion(name, prompt, completion, fields=fields, **self._labels(number, completion))

    def seen_by(self, teacher: str, sample: Sample) -> Sample:
        """All that follows the prompt, after the teacher's own prompt."""
        prompt = self.items[sample.metadata["prompt"]]
        if (own := prompt.teacher_ids.get(teacher)) is None:
            return sample
        # In the warm-up, a token that spans the prompt and its completion takes the place of the prompt's last ones.
        start = len(os.path.commonprefix([prompt.token_ids.tolist(), sample.token_ids.tolist()]))  # noqa: RUF071
        token_ids, loss_mask = sample.token_ids[start:], sample.loss_mask[start:]
        before = torch.from_numpy(own[: len(own) - (len(prompt.token_ids) - start)])
        return Sample(sample.id, torch.cat([before, token_ids]), torch.cat([before < 0, loss_mask]))

    def _labels(self, number: int, last_reply: Sequence[int]) -> dict[str, Any]:
        truncated = last_reply[-1] not in self.end_ids
        return {"teachers": self.items[number].teachers, "metadata": {"prompt": number, "truncated": truncated}}

    def _by_content(self, rows: str) -> dict[str, Any]:
        return {"prompts": rows, "teachers": {name: teacher.content_digest() for name, teacher in self.frozen.items()}}

    def _encode(self, row: PromptRow, trains: bool) -> TaughtPrompt:
        teachers = {name: weight for name, weight in sorted(teachers_of(row.columns, self._weights).items()) if weight}
        systems = {name: text for name, text in self._config.teacher_system_prompts.items() if name in teachers}
        ids = self._ids(row, row.prompt)
        own = {name: self._ids(row, with_system(row.prompt, text)) for name, text in systems.items()}
        has_completion = trains and self._config.teacher_warmup_steps and row.columns.get("completion")
        before, completion = self._completion(row, teachers) if has_completion else (ids, None)
        readers = {f"teacher {name!r}": (len(own.get(name, ids)), self._contexts[name]) for name in teachers}
        prompt = self._fit(row, ids, readers, 0 if completion is None else len(before) + len(completion) - len(ids))
        return TaughtPrompt(
            **vars(prompt), teachers=teachers, teacher_ids=own, completion_ids=completion, before_completion=before
        )

    def _completion(self, row: PromptRow, teachers: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens before it, and its own: those that `sft` would train."""
        completion = text_or_messages(row.columns["completion"], "completion")
        if isinstance(row.prompt, str):
            if not isinstance(completion, str):
                raise ValueError("after a prompt that is text, the completion must be text")
            end = self.vocabulary.closing_ids[max(teachers, key=teachers.__getitem__)]
            sequence = self.chat.text_sequence(row.prompt, completion, end)
        elif isinstance(completion, str) or len(completion) == 1:
            [sequence] = self.chat.sequences(with_completion(row.prompt, completion), self._tools(row), row.effort)
        else:
            raise ValueError(f"the completion must be text or one reply, got {len(completion)} messages")
        trained = list(itertools.compress(sequence.token_ids, sequence.loss_mask))
        completion_ids = self._checked(trained)
        return self._checked(sequence.token_ids[: sequence.loss_mask.index(True)]), completion_ids
