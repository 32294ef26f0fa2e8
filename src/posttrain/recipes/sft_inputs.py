"""Conversations for supervised fine-tuning, as token ids with a loss mask."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from posttrain.data import Sample
from posttrain.recipes.sft_config import SFTConfig
from posttrain.training.cells import Messages, at_place, effort_of, from_cell, text_or_messages, tools_of
from posttrain.training.config import Rows
from posttrain.training.inputs import Inputs
from posttrain.training.tables import read_rows

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Example(NamedTuple):
    token_ids: np.ndarray
    loss_mask: np.ndarray

    @property
    def longest(self) -> int:
        return len(self.token_ids)

    def content(self) -> list[Any]:
        return [self.token_ids.tobytes().hex(), np.packbits(self.loss_mask).tobytes().hex()]

    def sample(self, name: str) -> Sample:
        return Sample(name, torch.from_numpy(self.token_ids), torch.from_numpy(self.loss_mask))


class SFTInputs(Inputs[Example]):
    """A conversation gives several examples where its format drops earlier reasoning."""

    _config: SFTConfig

    def __init__(self, config: SFTConfig) -> None:
        super().__init__(config, {})
        self.overlong = 0
        self.items = self._read(config.data)
        self.training_count = len(self.items)
        if config.eval_data is not None:
            self.items += self._read(config.eval_data)

    def _by_content(self, rows: str) -> dict[str, Any]:
        return {"data": rows}

    def _read(self, source: Rows) -> list[Example]:
        examples: list[Example] = []
        for place, row in read_rows(source, "messages", "conversations", "prompt"):
            with at_place(place):
                effort = effort_of(row, self._config.effort)
                sequences = self._sequences(row, effort)
                if not any(any(mask) for _, mask in sequences):
                    raise ValueError("there is no reply of the assistant's to train on")
                examples += self._fitting(sequences, effort)
        if not examples:
            raise ValueError("every conversation is too long to train on")
        return examples

    def _sequences(self, row: Mapping[str, Any], effort: str | None) -> Sequence[tuple[Sequence[int], Sequence[bool]]]:
        if "messages" in row or "conversations" in row:
            return self.chat.sequences(_conversation(row), tools_of(row), effort)
        if "completion" not in row:
            raise ValueError("a prompt needs a completion")
        prompt, completion = (text_or_messages(row[column], column) for column in ("prompt", "completion"))
        if isinstance(prompt, str) and isinstance(completion, str):
            end = self.tokenizer.eos_token_id
            before, after = self.chat.prompt(prompt), self.chat.completion(completion) + ([] if end is None else [end])
            return [(before + after, [False] * len(before) + [True] * len(after))]
        untrained = [{**each, "weight": 0} if each["role"] == "assistant" else each for each in _said("user", prompt)]
        return self.chat.sequences([*untrained, *_said("assistant", completion)], tools_of(row), effort)

    def _fitting(
        self, sequences: Sequence[tuple[Sequence[int], Sequence[bool]]], effort: str | None
    ) -> Iterator[Example]:
        limits = self._limits(effort) | ({"max_length": self._config.max_length} if self._config.max_length else {})
        for ids, mask in sequences:
            name, limit = min(limits.items(), key=lambda each: each[1], default=("", len(ids)))
            if len(ids) > limit:
                if self._config.overlong == "refuse":
                    raise ValueError(
                        f"{len(ids)} tokens do not fit {name} ({limit} tokens); set overlong to skip or truncate"
                    )
                self.overlong += 1
            if (len(ids) <= limit or self._config.overlong == "truncate") and any(mask[:limit]):
                yield Example(self._checked(ids[:limit]), np.array(mask[:limit], bool))


def _conversation(row: Mapping[str, Any]) -> Messages:
    value = from_cell(row.get("messages", row.get("conversations")), "[")
    if isinstance(value, list) and all(
        isinstance(each, Mapping) and isinstance(each.get("from"), str) for each in value
    ):
        value = [
            {"role": _SHAREGPT_ROLES.get(each["from"], each["from"]), "content": each.get("value")} for each in value
        ]
    messages = text_or_messages(value, "conversation")
    if isinstance(messages, str):
        raise ValueError("the conversation is not a JSON list of messages")
    return messages


def _said(role: str, value: str | Messages) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value
