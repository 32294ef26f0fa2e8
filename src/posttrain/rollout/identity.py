"""Tells later weights of the model that filled a token log from another model."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

_FORMAT = 1
_NAME = "model.json"
_MATRICES, _VALUES = 32, 64
_UNRELATED = 1.0  # as a share of their norm; independently drawn weights are 1.4 apart


@dataclass(frozen=True)
class ModelIdentity:
    """What an engine knows of its model. A server knows only a name."""

    name: str
    policy_version: int
    architecture: str = ""
    weights: Mapping[str, Sequence[float]] = field(default_factory=dict)  # a few values of some matrices, by name

    @classmethod
    def of(cls, model: Any, policy_version: int) -> "ModelIdentity":
        """Of a transformers model. Adapters, packed experts, another dtype and added tokens leave it the same model."""
        config = model.config.get_text_config()
        sizes = (getattr(config, name, None) for name in ("model_type", "num_hidden_layers", "hidden_size"))
        matrices = {
            name.removeprefix("base_model.model.").replace(".base_layer", ""): weight
            for name, weight in model.named_parameters()
            if weight.ndim == 2 and not (weight.is_meta or hasattr(weight, "device_mesh"))
        }
        # Rounded, so that the same weights in another dtype compare equal.
        weights = {name: matrices[name][0, :_VALUES].bfloat16().tolist() for name in list(matrices)[:_MATRICES]}
        return cls(str(model.config.name_or_path), policy_version, " ".join(map(str, sizes)), weights)

    def differs_from(self, logged: "ModelIdentity") -> str | None:
        """Why this is not the logged model, nor later weights of it."""
        if self.architecture and logged.architecture and self.architecture != logged.architecture:
            return f"its type, layers and width were {logged.architecture}, and are now {self.architecture}"
        if self.policy_version > logged.policy_version:
            return None
        names = [name for name in self.weights if len(logged.weights.get(name, ())) == len(self.weights[name])]
        old, new = (np.array([value for name in names for value in side.weights[name]]) for side in (logged, self))
        distance = np.linalg.norm(new - old) / max(float(np.linalg.norm(old)), 1e-30) if names else None
        if distance is not None and distance > _UNRELATED:
            return "the weights have nothing in common"
        is_renamed = self.name != logged.name and (names or not (self.architecture or logged.architecture))
        if is_renamed and (distance is None or distance > 0):
            return f"this is {self.name or 'another'}. If it holds later weights, give it a higher policy_version"
        return None


def check_model(folder: Path, identity: ModelIdentity) -> None:
    """A log without a readable record of its model takes any."""
    try:
        record = json.loads((folder / _NAME).read_bytes())
        version, logged = record.pop("format"), ModelIdentity(**record)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return
    if version != _FORMAT:
        raise ValueError(f"{folder / _NAME} has format {version}, and this release reads {_FORMAT}")
    if reason := identity.differs_from(logged):
        raise ValueError(
            f"the token log in {folder} was sampled from another model{f' ({logged.name})' * bool(logged.name)}: "
            f"{reason}. Give each model a folder of its own"
        )


def record_model(folder: Path, identity: ModelIdentity) -> None:
    unfinished = folder / f"{_NAME}.new"
    with suppress(OSError):  # a full disk must not keep a log from being read or released
        unfinished.write_text(json.dumps({"format": _FORMAT, **asdict(identity)}))
        unfinished.replace(folder / _NAME)
