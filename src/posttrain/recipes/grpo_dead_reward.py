"""Stops a run whose reward is dead: it always fails, or it gives every reply the same."""

from collections.abc import Sequence

from posttrain.recipes.grpo_config import GRPOConfig
from posttrain.recipes.grpo_samples import Outcome
from posttrain.training.errors import Halted
from posttrain.training.metrics_file import read_metrics
from posttrain.training.run import Run

_FAILED_STEPS = 5
_CONSTANT_STEPS = 30  # on a hard task every reply may fairly be wrong for a while
_SHORTEST_CONSTANT_RUN = 10  # a shorter run is a trial
_IDLE_STEPS = 5


class RewardWatch:
    """Sees the outcomes of all ranks, so all ranks raise Halted together."""

    def __init__(self, run: Run, config: GRPOConfig) -> None:
        self._run, self._config = run, config
        self._means = [row["reward"] for row in read_metrics(run.folder.path) if "reward" in row] if run.step else []
        self._failed = self._constant = 0  # steps in a row
        self._value: float | None = None  # of the constant steps
        self._idle: list[Sequence[Outcome]] = []  # the latest steps in a row that gave no policy gradient

    @property
    def is_suspect(self) -> bool:
        """Whether the latest step may be a dead reward's."""
        return bool(self._failed or self._constant)

    def check(self, step: int, outcomes: Sequence[Outcome]) -> None:
        """Before the step is trained."""
        if rewards := [outcome.reward for outcome in outcomes if outcome.reward is not None]:
            self._failed = 0
            self._check_constant(rewards)
        else:
            self._check_failed(step, outcomes)
        self._idle = [] if any(outcome.advantage for outcome in outcomes) else [*self._idle, outcomes]
        if len(self._idle) == min(_IDLE_STEPS, self._config.steps):
            self._warn_of_idle_steps()

    def _check_failed(self, step: int, outcomes: Sequence[Outcome]) -> None:
        config = self._config
        self._failed += 1
        # One step alone may have drawn only rows that cannot be scored.
        limit = min(2, config.steps) if step == config.steps else _FAILED_STEPS
        if self._failed >= (config.reward_patience or limit):
            error = next((outcome.error for outcome in outcomes if outcome.error), "no reason was given")
            raise Halted(
                f"every reward failed in steps {step - self._failed + 1} to {step}: {error}. "
                "Mend that, and the same command scores these steps again"
            )

    def _check_constant(self, rewards: Sequence[float]) -> None:
        config, value = self._config, rewards[0] if len(set(rewards)) == 1 else None
        is_solved = value is not None and min(self._means, default=value) + 1e-9 < value >= max(self._means) - 1e-9
        self._constant = 0 if value is None or is_solved else 1 + self._constant * (value == self._value)
        self._value = value
        self._means.append(sum(rewards) / len(rewards) if value is None else value)
        if self._constant >= (
            config.reward_patience or min(_CONSTANT_STEPS, max(_SHORTEST_CONSTANT_RUN, config.steps))
        ):
            raise Halted(
                f"every reply got the reward {value:g} in {self._constant} steps in a row. Mend the reward and give "
                "the same command, or raise --reward-patience if the task is that hard"
            )

    def _warn_of_idle_steps(self) -> None:
        outcomes = [outcome for step in self._idle for outcome in step]
        failed = sum(outcome.reward is None for outcome in outcomes) / len(outcomes)
        cut = sum(outcome.truncated for outcome in outcomes) / len(outcomes)
        self._run.warn(
            f"nothing was learnt from the last {len(self._idle)} steps: no group had two different rewards. "
            f"{failed:.0%} of the rewards failed, and {cut:.0%} of the replies ran out of tokens"
        )
        self._idle = []
