"""Rewards: plain functions, verifiers, a length penalty and a generative judge. Importing this loads no torch."""

from posttrain.rewards.functions import Attempt, load_reward
from posttrain.rewards.judge.prompt import (
    is_judging_row,
    judging_messages,
    judging_reward,
    judging_task,
    parse_verdict,
    verdict_line,
)
from posttrain.rewards.judge.voting import Judge, JudgeConfig
from posttrain.rewards.math.text import final_answer, final_box
from posttrain.rewards.scorer import LengthPenalty, Scorer, Scores
from posttrain.rewards.unit_tests.reward import UnitTests, unit_tests
from posttrain.rewards.verifiers import exact_match, math
from posttrain.rewards.workspace import File, SandboxConfig, Workspace

__all__ = [
    "Attempt",
    "File",
    "Judge",
    "JudgeConfig",
    "LengthPenalty",
    "SandboxConfig",
    "Scorer",
    "Scores",
    "UnitTests",
    "Workspace",
    "exact_match",
    "final_answer",
    "final_box",
    "is_judging_row",
    "judging_messages",
    "judging_reward",
    "judging_task",
    "load_reward",
    "math",
    "parse_verdict",
    "unit_tests",
    "verdict_line",
]
