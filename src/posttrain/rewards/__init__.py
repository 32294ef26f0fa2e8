"""Rewards: plain functions, verifiers, a length penalty and a generative judge. Importing this loads no torch."""

from posttrain.rewards.attempt import Attempt
from posttrain.rewards.judge import Judge, JudgeConfig
from posttrain.rewards.judging import is_judging_row, judging_reward, judging_task, verdict_line
from posttrain.rewards.length import LengthPenalty
from posttrain.rewards.loading import load_reward
from posttrain.rewards.math_text import final_answer, final_box
from posttrain.rewards.scorer import Scorer, Scores
from posttrain.rewards.unit_testing import UnitTests, unit_tests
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
    "judging_reward",
    "judging_task",
    "load_reward",
    "math",
    "unit_tests",
    "verdict_line",
]
