"""Keeps a rollout from ending on a few long replies: which to start, where to pause them, and which to train.

Replies pause at a number of tokens, not at a moment. So the outcome follows from their lengths alone, whatever the
engine, the size of its cache, the number of ranks or an interruption.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Progress(NamedTuple):
    tokens: int = 0
    ended: bool = False


Limits = Mapping[int, int | None]  # by reply: the length at which to pause it, or None to let it end


@dataclass
class CarryOver:
    """Replies are numbered in the order of their start, and are open until a step takes them.

    Each is taken once, at most `max_staleness` steps after the one that started it. `budget` is a reply's most tokens.
    """

    batch: int
    max_staleness: int
    budget: int
    started: int = 0
    first_steps: dict[int, int] = field(default_factory=dict)  # of the open replies, oldest first
    progress: dict[int, Progress] = field(default_factory=dict)  # of the open replies, oldest first
    lengths: list[int] = field(default_factory=list)  # of the latest replies that ended

    @property
    def capacity(self) -> int:
        """The most open replies that can all be taken in time."""
        return (self.max_staleness + 1) * self.batch

    def take(self, step: int, total: int, sample: Callable[[Limits], Mapping[int, Progress]]) -> list[int]:
        """The step's replies, of `total` in the whole run. It calls `sample` only while too few have ended.

        A reply pauses at most once, since its tokens must then be prefilled again.
        """
        while not self.is_ready(step, total):
            self.start(step, total)
            pause = self._pause() if self.started < total else None  # the run's last tail has nothing to ride with
            unfinished = {number: tokens for number, (tokens, ended) in self.progress.items() if not ended}
            self.update(sample({number: None if tokens else pause for number, tokens in unfinished.items()}))
        return self.remove_batch()

    def start(self, step: int, total: int) -> None:
        while len(self.progress) < self.capacity and self.started < total:
            self.first_steps[self.started], self.progress[self.started] = step, Progress()
            self.started += 1

    def update(self, progress: Mapping[int, Progress]) -> None:
        self.progress |= progress
        lengths = [tokens for _, (tokens, ended) in sorted(progress.items()) if ended]
        self.lengths = [*self.lengths, *lengths][-self.capacity :]

    def is_ready(self, step: int, total: int) -> bool:
        """Whether a batch has ended, and later steps have room in time for all that it leaves."""
        batch = set(self._oldest_ended())
        if len(batch) < min(self.batch, len(self.progress) + max(0, total - self.started)):
            return False
        left = (number for number in self.progress if number not in batch)
        return all(
            self.progress[number].ended
            or step + 1 + place // self.batch <= self.first_steps[number] + self.max_staleness
            for place, number in enumerate(left)
        )

    def remove_batch(self) -> list[int]:
        batch = self._oldest_ended()
        for number in batch:
            del self.first_steps[number], self.progress[number]
        return batch

    def _oldest_ended(self) -> list[int]:
        return [number for number, (_, ended) in self.progress.items() if ended][: self.batch]

    def _pause(self) -> int | None:
        """Half of the longest reply, so that its second half is no longer than the next rollout; or None.

        At most a quarter of the replies should pause, which bounds the prefill.
        """
        paused = [min(2 * tokens, self.budget) for tokens, ended in self.progress.values() if not ended]
        if not (lengths := sorted(self.lengths + [length for length in paused if length])):
            return -(-self.budget // 2)
        longest, steps = lengths[-1], self.max_staleness
        pause = max(longest // 2, lengths[len(lengths) * 3 // 4])
        # Paused replies bring the next rollout one step forward, which a short tail does not repay.
        return pause if pause and pause * (steps + 1) <= longest * steps else None
