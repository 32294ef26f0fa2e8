"""What a sample asks of the teachers: how much each one counts, and which hidden states it must give."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from posttrain.data import Sample
from posttrain.teachers.cache import Key, sample_digest


class Need(NamedTuple):
    tokens: int  # trained ones
    weights: dict[str, float]  # all above zero; none for a sample that trains nothing
    keys: dict[str, Key]  # of each of those teachers' hidden states


class Needs:
    def __init__(self, fingerprints: Mapping[str, str], view: Callable[[str, Sample], Sample] | None) -> None:
        self._fingerprints, self._view = fingerprints, view
        self._known: WeakKeyDictionary[Sample, Need] = WeakKeyDictionary()

    def read(self, sample: Sample) -> Need:
        """From the sample's tokens as they are now."""
        tokens = sample.trained_tokens
        weights = self.weights(sample) if tokens else {}
        views = {name: self.seen_by(name, sample) for name in weights}
        digests = {seen: sample_digest(seen) for seen in set(views.values())}
        keys = {name: (self._fingerprints[name], digests[seen]) for name, seen in views.items()}
        self._known[sample] = need = Need(tokens, weights, keys)
        return need

    def recall(self, sample: Sample) -> Need:
        """As last read. Good for planning only, since a tensor can be changed in place."""
        return self._known.get(sample) or self.read(sample)

    def weights(self, sample: Sample) -> dict[str, float]:
        names = list(self._fingerprints)
        weights = sample.teachers or dict.fromkeys(names, 1 / len(names))
        for name, weight in weights.items():
            if name not in self._fingerprints:
                raise ValueError(f"sample {sample.id!r} names teacher {name!r}; the pool has {names}")
            if not 0 <= weight < math.inf:
                raise ValueError(f"sample {sample.id!r} gives teacher {name!r} the weight {weight}")
        return {name: float(weight) for name, weight in weights.items() if weight > 0}

    def seen_by(self, name: str, sample: Sample) -> Sample:
        seen = sample if self._view is None else self._view(name, sample)
        if (
            seen is not sample
            and seen.token_ids[seen.loss_mask].tolist() != sample.token_ids[sample.loss_mask].tolist()
        ):
            raise ValueError(f"the view of sample {sample.id!r} for teacher {name!r} trains other tokens")
        return seen
