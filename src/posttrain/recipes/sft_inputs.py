"""Conversations for supervised fine-tuning, as token ids with a loss mask."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from posttrain.chat import TrainingSequence, check_answers
from posttrain.chat.interface import check_text_prompt
from posttrain.data import Sample
from posttrain.recipes.sft_config import SFTConfig
from posttrain.training.cells import (
    as_messages,
    at_place,
    effort_of,
    text_or_messages,
    tools_of,
    with_completion,
    with_system_column,
)
from posttrain.training.config import Rows
from posttrain.training.inputs import Inputs
from posttrain.training.parallel import parallel_map
from posttrain.training.progress import say
from posttrain.training.tables import read_rows

_ROWS_PER_NOTICE = 50_000


class Example(NamedTuple):
    token_ids: np.ndarray
    loss_mask: np.ndarray

    @property
    def longest(self) -> int:
        return len(self.token_ids)

    def content(self) -> list[Any]:
        return [hashlib.sha256(self.token_ids.tobytes() + self.loss_mask.tobytes()).hexdigest()]

    def sample(self, name: str, number: int | None = None) -> Sample:
        token_ids, loss_mask = torch.from_numpy(self.token_ids), torch.from_numpy(self.loss_mask)
        return Sample(name, token_ids, loss_mask, metadata={"example": number})


class SFTInputs(Inputs[Example]):
    """A conversation gives several examples where its format drops earlier reasoning."""

    _config: SFTConfig

    def __init__(self, config: SFTConfig) -> None:
        super().__init__(config, {})
        self.overlong = 0
        self._places: list[str] = []  # of each example's row
        self.items = self._read(config.data)
        self.training_count = len(self.items)
        if config.eval_data is not None:
            self.items += self._read(config.eval_data)

    def place_of(self, sample: Sample) -> str:
        return self._places[sample.metadata["example"]]

    def _by_content(self, rows: str) -> dict[str, Any]:
        return {"data": rows}

    def _read(self, source: Rows) -> list[Example]:
        examples: list[Example] = []
        rows, count = read_rows(source, "messages", "conversations", "prompt"), 0
        for count, (place, fitting, overlong) in enumerate(parallel_map(self._examples, rows), 1):
            examples += fitting
            self._places += [place] * len(fitting)
            self.overlong += overlong
            if count % _ROWS_PER_NOTICE == 0 and os.environ.get("RANK", "0") == "0":
                say(f"tokenized {count:,} conversations")
        if not examples:
            where = f"{source}: " if isinstance(source, str | os.PathLike) else ""
            raise ValueError(where + ("every conversation is too long" if count else "there are no conversations"))
        return examples

    def _examples(self, placed: tuple[str, Mapping[str, Any]]) -> tuple[str, list[Example], int]:
        """A row's place, its examples, and how many of its sequences were too long."""
        (place, row), config = placed, self._config
        with at_place(place):
            effort = effort_of(row, config.effort)
            sequences = self._sequences(row, effort)
            limits = self._limits(effort) | ({"max_length": config.max_length} if config.max_length else {})
            longest = max(len(ids) for ids, _ in sequences)
            name, limit = min(limits.items(), key=lambda each: each[1], default=("", longest))
            if longest > limit and config.overlong == "refuse":
                raise ValueError(
                    f"{longest} tokens do not fit {name} ({limit} tokens); set overlong to skip or truncate"
                )
            examples = [
                Example(self._checked(ids[:limit]), np.array(mask[:limit], bool))
                for ids, mask in sequences
                if (len(ids) <= limit or config.overlong == "truncate") and any(mask[:limit])
            ]
            if not examples and longest <= limit:
                raise ValueError("there is no reply of the assistant's to train on")
            return place, examples, sum(len(ids) > limit for ids, _ in sequences)

    def _sequences(self, row: Mapping[str, Any], effort: str | None) -> list[TrainingSequence]:
        if "messages" in row or "conversations" in row:
            messages = text_or_messages(row.get("messages", row.get("conversations")), "conversation")
            if isinstance(messages, str):
                raise ValueError("the conversation is not a JSON list of messages")
        elif "completion" not in row:
            raise ValueError("a prompt needs a completion")
        else:
            prompt, completion = (text_or_messages(row[column], column) for column in ("prompt", "completion"))
            if isinstance(prompt, str) and isinstance(completion, str):
                check_text_prompt(tools_of(row))
                prompt = with_system_column(row, prompt)
                return [self.chat.text_sequence(prompt, completion, self.tokenizer.eos_token_id)]
            messages = with_completion(as_messages("user", prompt), completion)
        if effort != "none":
            check_answers(messages)
        return self.chat.sequences(with_system_column(row, messages), tools_of(row), effort)
