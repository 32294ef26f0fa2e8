"""What every recipe is given, read and checked before any weights are loaded."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from posttrain.chat import DeepSeekFormat, Prose, add_special_tokens, chat_format, writes_date
from posttrain.models.description import Description, describe_student
from posttrain.models.vocabulary import share_vocabulary
from posttrain.training.config import TrainingConfig
from posttrain.training.first_date import first_date
from posttrain.training.trackers import check_tracker


class Item(Protocol):
    """A row as tokens."""

    @property
    def longest(self) -> int:
        """The most tokens that a sample of it can have."""

    def content(self) -> list[Any]:
        """As JSON, all that must stay the same for a run to go on."""


T = TypeVar("T", bound=Item)


class Inputs(Generic[T]):
    """`items` holds the `training_count` that train, and after them the held-out ones.

    `frozen` are the models that score the student's tokens: teachers, or a reference.
    """

    def __init__(self, config: TrainingConfig, frozen: Mapping[str, str | Path]) -> None:
        self._config = config
        self.choices: dict[str, Any] = {}  # kept in the run's record, where `stored_choices` finds them
        check_tracker(config.report_to)
        self.student = describe_student(config.student)
        self.frozen = {name: Description(source) for name, source in frozen.items()}
        self.tokenizer = self.student.load_tokenizer()
        self.vocabulary = share_vocabulary(self.tokenizer, self.frozen or {"student": self.student})
        if (rows_of_head := self.student.config.get_text_config().vocab_size) < self.vocabulary.size:
            raise ValueError(
                f"the student has a head of {rows_of_head} rows for a vocabulary of {self.vocabulary.size}"
            )
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = next(iter(self.vocabulary.chat_templates.values()), None)
        prose = None if config.chat_prose is None else Prose.load(config.chat_prose)
        date = None
        if writes_date(f"{self.tokenizer.chat_template}{config.chat_template_args}"):
            date = first_date(config.out)
            self.choices["date"] = date.isoformat()
        self.chat = chat_format(
            self.tokenizer,
            config.chat_format,
            prose=prose,
            template_arguments=config.chat_template_args,
            date=date,
            read_file=self._student_file,
        )
        if prose is not None and isinstance(self.chat, DeepSeekFormat):
            add_special_tokens(self.tokenizer, prose=prose)  # it has them all; this saves the prose with the model
        # A base model's own end token is often not the one that ends a turn in its template.
        self.end_ids = sorted(self.vocabulary.end_ids | self.student.end_ids(self.tokenizer) | {*self.chat.stop_ids})
        self.context = self.student.context_length
        self.items: list[T] = []
        self.training_count = 0

    @property
    def held_out(self) -> range:
        return range(self.training_count, len(self.items))

    def fixed_settings(self, dtype: object) -> dict[str, Any]:
        """Models and rows count by their content, so they may move between starts."""
        digest = hashlib.sha256()
        for item in self.items[: self.training_count]:
            digest.update(json.dumps(item.content(), sort_keys=True, default=str).encode())
        rows = f"{self.training_count} rows with digest {digest.hexdigest()[:16]}"
        return self._config.fixed_settings(
            student=self.student.content_digest(), dtype=str(dtype), **self._by_content(rows)
        )

    def _by_content(self, rows: str) -> dict[str, Any]:
        """The recipe's own settings that name files or models."""
        raise NotImplementedError

    def _student_file(self, name: str) -> bytes | None:
        return next(filter(None, (checkpoint.read_bytes(name) for checkpoint in self.student.checkpoints)), None)

    def _checked(self, ids: Sequence[int]) -> np.ndarray:
        if not ids:
            raise ValueError("the text has no tokens")
        if max(ids) >= self.vocabulary.size:
            raise ValueError(f"the text has token id {max(ids)}, but the models have {self.vocabulary.size} tokens")
        return np.array(ids, np.int32)

    def _limits(self, effort: str | None) -> dict[str, int]:
        """What bounds a whole sample of this effort, by its name in an error."""
        limits = {} if self.context is None else {"the context of the student": self.context}
        return limits if effort is None else limits | {f"the window of effort {effort!r}": self._config.window(effort)}
