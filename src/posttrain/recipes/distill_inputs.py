"""A distillation run's prompts, with what each teacher reads and weighs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from posttrain.data import Sample
from posttrain.recipes.distill_config import DistillConfig
from posttrain.recipes.distill_weights import check_weights, teachers_of
from posttrain.rollout import Rollout, to_sample
from posttrain.training.cells import at_place
from posttrain.training.prompt_inputs import Prompt, PromptInputs
from posttrain.training.prompts import PromptRow


@dataclass(frozen=True, eq=False)
class TaughtPrompt(Prompt):
    teachers: Mapping[str, float]  # all above zero
    teacher_ids: Mapping[str, np.ndarray]  # for the teachers that have a system prompt
    completion_ids: np.ndarray | None  # for the warm-up, with an end token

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
        prompt = self.items[number].token_ids.tolist()
        fields = {"logprobs": torch.tensor([0.0] * len(prompt) + [torch.nan] * len(completion))}
        return Sample.from_completion(name, prompt, completion, fields=fields, **self._labels(number, completion))

    def seen_by(self, teacher: str, sample: Sample) -> Sample:
        """All that follows the prompt, after the teacher's own prompt."""
        prompt = self.items[sample.metadata["prompt"]]
        if (own := prompt.teacher_ids.get(teacher)) is None:
            return sample
        token_ids, loss_mask = sample.token_ids[len(prompt.token_ids) :], sample.loss_mask[len(prompt.token_ids) :]
        before = torch.from_numpy(own)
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
        own = {name: self._ids(row, _with_system(row.prompt, text)) for name, text in systems.items()}
        text = row.columns.get("completion") if trains and self._config.teacher_warmup_steps else None
        completion = self._completion(text, teachers) if text else None
        readers = {f"teacher {name!r}": (len(own.get(name, ids)), self._contexts[name]) for name in teachers}
        prompt = self._fit(row, ids, readers, 0 if completion is None else len(completion))
        return TaughtPrompt(**vars(prompt), teachers=teachers, teacher_ids=own, completion_ids=completion)

    def _completion(self, text: Any, teachers: Mapping[str, float]) -> np.ndarray:
        if not isinstance(text, str):
            raise ValueError(f"completion must be text, got {type(text).__name__}")
        end = self.vocabulary.closing_ids[max(teachers, key=teachers.__getitem__)]
        return self._checked(self.chat.completion(text) + ([] if end is None else [end]))


def _with_system(prompt: Any, system: str) -> Any:
    if isinstance(prompt, str):
        return f"{system}\n\n{prompt}"
    first, *rest = prompt
    if first["role"] == "system" and isinstance(first["content"], str):
        return [{**first, "content": f"{system}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": system}, *prompt]
