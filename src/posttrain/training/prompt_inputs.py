"""The inputs of a recipe that samples: prompts as token ids, each with the room that its reply has."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from posttrain.agents import AgentConfig, tool_schemas
from posttrain.chat import DeepSeekFormat, Tools
from posttrain.training.cells import Messages, at_place
from posttrain.training.inputs import Inputs
from posttrain.training.prompts import PromptRow, read_prompts
from posttrain.training.sampling_config import SamplingConfig


@dataclass(frozen=True, eq=False)
class Prompt:
    row: PromptRow
    token_ids: np.ndarray
    new_tokens: int  # the most in one reply
    longest: int  # with the prompt, and for an agent with all its turns
    is_agent: bool

    def content(self) -> list[Any]:
        return [self.token_ids.tolist(), *self._beyond_defaults()]

    def _beyond_defaults(self) -> list[Any]:
        """Nothing for a plain row, whose room follows from the run's settings."""
        return [self.row.columns, self.longest] if self.is_agent else [self.longest] * (self.row.effort is not None)


P = TypeVar("P", bound=Prompt)


class PromptInputs(Inputs[P]):
    _config: SamplingConfig

    def __init__(self, config: SamplingConfig, frozen: Mapping[str, str | Path]) -> None:
        self._rows = read_prompts(config.prompts, config.effort)
        self._held_out_rows = [] if config.eval_prompts is None else read_prompts(config.eval_prompts, config.effort)
        super().__init__(config, frozen)
        self.agents = AgentConfig(
            max_turns=max(1, config.agent_turns),
            substrate=config.sandbox_substrate,
            image=config.sandbox_image,
            command_timeout=config.sandbox_timeout,
        )

    def _encode_rows(self) -> None:
        self.training_count = len(self._rows)
        for row in (*self._rows, *self._held_out_rows):
            with at_place(row.place):
                if self._is_agent(row):
                    self._check_agent(row)
                self.items.append(self._encode(row, trains=len(self.items) < self.training_count))

    def _encode(self, row: PromptRow, trains: bool) -> P:
        raise NotImplementedError

    def _is_agent(self, row: PromptRow) -> bool:
        choice = str(row.columns.get("agent", True)).strip().lower() if self._config.agent_turns else "false"
        if choice not in ("true", "false", "1", "0"):
            raise ValueError(f"agent must be true or false, got {row.columns['agent']!r}")
        return choice in ("true", "1")

    def _check_agent(self, row: PromptRow) -> None:
        if not isinstance(self.chat, DeepSeekFormat):
            raise ValueError("an agent needs the deepseek-v4 chat format; `posttrain add-tokens` prepares a model")
        if isinstance(row.prompt, str) or row.tools:
            raise ValueError('an agent\'s prompt is messages, with no tools of its own; or give the row "agent": false')
        self.agents.check(row.columns)

    def _ids(self, row: PromptRow, prompt: str | Messages) -> np.ndarray:
        """`prompt` is the row's own, or what a model reads in its place."""
        return self._checked(self.chat.prompt(prompt, self._tools(row), row.effort))

    def _tools(self, row: PromptRow) -> Tools | None:
        return tool_schemas() if self._is_agent(row) else row.tools

    def _fit(
        self, row: PromptRow, ids: np.ndarray, readers: Mapping[str, tuple[int, int | None]], given: int = 0
    ) -> Prompt:
        """`readers` has each frozen model's prompt length and context. `given` counts a completion that must fit."""
        config, is_agent = self._config, self._is_agent(row)
        limits = {name: (len(ids), limit) for name, limit in self._limits(row.effort).items()}
        limits |= {f"the context of {name}": (read, limit) for name, (read, limit) in readers.items() if limit}
        needed = max(given, config.plain_new_tokens if row.effort is None else 1)
        for name, (read, limit) in limits.items():
            if read + needed > limit:
                raise ValueError(f"{read} prompt tokens and up to {needed} new ones do not fit {name} ({limit} tokens)")
        room = min((limit - read for read, limit in limits.values()), default=config.window("high"))
        new_tokens = config.plain_new_tokens if row.effort is None else min(room, config.max_new_tokens or room)
        return Prompt(row, ids, new_tokens, len(ids) + (room if is_agent else max(given, new_tokens)), is_agent)
