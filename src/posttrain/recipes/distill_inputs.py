"""Everything that a distillation run is given, read and checked before any weights are loaded."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from posttrain.data import Sample
from posttrain.models.description import Description
from posttrain.models.prompt_encoding import PromptEncoder
from posttrain.models.vocabulary import share_vocabulary
from posttrain.recipes.distill_config import DistillConfig
from posttrain.training.prompts import PromptRow, at_place, check_weights, read_prompts
from posttrain.training.trackers import check_tracker


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: np.ndarray
    teachers: Mapping[str, float]  # all above zero
    teacher_ids: Mapping[str, np.ndarray]  # for the teachers that have a system prompt
    completion_ids: np.ndarray | None  # for the warm-up, with an end token


class Inputs:
    """`prompts` holds the `training_count` training prompts, and after them the held-out ones."""

    def __init__(self, config: DistillConfig) -> None:
        self._config = config
        check_tracker(config.report_to)
        with at_place("teacher_weights"):
            given = config.teacher_weights or dict.fromkeys(config.teachers, 1 / len(config.teachers))
            defaults = dict.fromkeys(config.teachers, 0.0) | check_weights(given, config.teachers)
        rows = read_prompts(config.prompts, defaults)
        held_out = [] if config.eval_prompts is None else read_prompts(config.eval_prompts, defaults)

        self.student = Description(config.student)
        if getattr(self.student.config, "quantization_config", None) or self.student.adapter:
            raise ValueError(
                f"the student {config.student} is quantized or an adapter; give a model with whole weights"
            )
        self.teachers = {name: Description(source) for name, source in config.teachers.items()}
        self.tokenizer = self.student.load_tokenizer()
        self.vocabulary = share_vocabulary(self.tokenizer, self.teachers)
        if (rows_of_head := self.student.config.get_text_config().vocab_size) < self.vocabulary.size:
            raise ValueError(
                f"the student has a head of {rows_of_head} rows for a vocabulary of {self.vocabulary.size}"
            )
        self.end_ids = sorted(self.vocabulary.end_ids | self.student.end_ids(self.tokenizer))
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = next(iter(self.vocabulary.chat_templates.values()), None)

        self.encoder = PromptEncoder(self.tokenizer, config.chat_template_args)
        self._contexts = {name: teacher.context_length for name, teacher in self.teachers.items()}
        self._student_context = self.student.context_length
        self.training_count = len(rows)
        self.prompts = [self._encode(row, bool(config.teacher_warmup_steps)) for row in rows]
        self.prompts += [self._encode(row, False) for row in held_out]

    def fixed_settings(self, dtype: object) -> dict[str, Any]:
        """Models and prompts count by their content, so they may move between starts."""
        digest = hashlib.sha256()
        for prompt in self.prompts[: self.training_count]:
            completion = None if prompt.completion_ids is None else prompt.completion_ids.tolist()
            digest.update(json.dumps([prompt.token_ids.tolist(), sorted(prompt.teachers.items()), completion]).encode())
        return self._config.fixed_settings(
            student=self.student.content_digest(),
            teachers={name: teacher.content_digest() for name, teacher in self.teachers.items()},
            prompts=f"{self.training_count} rows with digest {digest.hexdigest()[:16]}",
            dtype=str(dtype),
        )

    def sample(self, name: str, number: int, completion: Sequence[int], logprobs: Sequence[float]) -> Sample:
        """`logprobs` are the student's as it sampled, or NaN where it did not."""
        prompt = self.prompts[number]
        fields = {"logprobs": torch.tensor([*[0.0] * len(prompt.token_ids), *logprobs])}
        metadata = {"prompt": number, "truncated": completion[-1] not in self.end_ids}
        return Sample.from_completion(
            name, prompt.token_ids.tolist(), completion, fields=fields, teachers=prompt.teachers, metadata=metadata
        )

    def seen_by(self, teacher: str, sample: Sample) -> Sample:
        """The same completion after the teacher's own prompt."""
        own = self.prompts[sample.metadata["prompt"]].teacher_ids.get(teacher)
        if own is None:
            return sample
        return Sample.from_completion(sample.id, own.tolist(), sample.token_ids[sample.loss_mask].tolist())

    def _encode(self, row: PromptRow, with_completion: bool) -> Prompt:
        with at_place(row.place):
            teachers = {name: weight for name, weight in sorted(row.teachers.items()) if weight}
            systems = {name: text for name, text in self._config.teacher_system_prompts.items() if name in teachers}
            ids = self._checked(self.encoder(row.prompt))
            own = {name: self._checked(self.encoder(_with_system(row.prompt, text))) for name, text in systems.items()}
            completion = self._completion(row.completion, teachers) if with_completion and row.completion else None
            budget = max(self._config.max_new_tokens, 0 if completion is None else len(completion))
            readers = {f"teacher {name!r}": (own.get(name, ids), self._contexts[name]) for name in teachers}
            for reader, (read, context) in {"the student": (ids, self._student_context), **readers}.items():
                if context is not None and len(read) + budget > context:
                    raise ValueError(
                        f"{len(read)} prompt tokens and up to {budget} new ones "
                        f"do not fit the context of {reader} ({context} tokens)"
                    )
            return Prompt(ids, teachers, own, completion)

    def _completion(self, text: Any, teachers: Mapping[str, float]) -> np.ndarray:
        if not isinstance(text, str):
            raise ValueError(f"completion must be text, got {type(text).__name__}")
        end = self.vocabulary.closing_ids[max(teachers, key=teachers.__getitem__)]
        return self._checked(self.encoder.completion(text) + ([] if end is None else [end]))

    def _checked(self, ids: list[int]) -> np.ndarray:
        if not ids:
            raise ValueError("the text has no tokens")
        if max(ids) >= self.vocabulary.size:
            raise ValueError(f"the text has token id {max(ids)}, but the models have {self.vocabulary.size} tokens")
        return np.array(ids, np.int32)


def _with_system(prompt: Any, system: str) -> Any:
    if isinstance(prompt, str):
        return f"{system}\n\n{prompt}"
    first, *rest = prompt
    if first["role"] == "system" and isinstance(first["content"], str):
        return [{**first, "content": f"{system}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": system}, *prompt]
