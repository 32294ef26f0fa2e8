"""Under expert parallelism a rank reads only its own experts, from a view of the checkpoint that has no others."""

import re
from copy import copy
from typing import Any

import torch
from torch import Tensor

from posttrain.models.architecture import text_model
from posttrain.models.loading.checkpoint import Checkpoint, StoredTensor
from posttrain.models.loading.meta_model import MetaModel, WeightGroup, put
from posttrain.models.loading.rules import Rule, dense_rules, mxfp4_rules
from posttrain.parallel.experts import experts_of

_NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")  # the last one in a key


def read_own_experts(meta_model: MetaModel, rank: int, ranks: int) -> None:
    """From now on its layers' weight groups have, of the experts, only this rank's share. Its modules do not change."""
    checkpoint = meta_model.frame.checkpoint
    totals = {name: experts.num_experts for name, experts in experts_of(meta_model.model).items()}
    view = copy(checkpoint)
    view.stored, view.encoded, view.tensors = dict(checkpoint.stored), dict(checkpoint.encoded), {}
    for rule in (rule for layer in meta_model.layers for rule in layer.rules):
        if total := totals.get(_module(rule)):
            _narrow(view, checkpoint, rule, total, range(rank * total // ranks, (rank + 1) * total // ranks))

    # The rules are found anew, for a model that has so few experts.
    small, layout = text_model(meta_model.config, torch.float32), getattr(meta_model.config, "mxfp4_layout", None)
    for experts in experts_of(small).values():
        for name, weight in list(experts.named_parameters(recurse=False)):
            put(experts, name, weight[: len(weight) // ranks])
    stored = view.meta_tensors()
    view.tensors = checkpoint.tensors | view.tensors
    own = {
        rule.targets: rule for rule in (mxfp4_rules(small, layout, stored) if layout else dense_rules(small, stored))
    }

    def narrowed(layer: WeightGroup) -> WeightGroup:
        if not (names := [name for rule in layer.rules if _module(rule) in totals for name in rule.targets]):
            return layer
        templates = {**layer.templates, **{name: layer.templates[name].chunk(ranks)[0] for name in names}}
        rules = [
            _checked(own.get(rule.targets), rule.targets, stored, templates) if _module(rule) in totals else rule
            for rule in layer.rules
        ]
        return WeightGroup(view, rules, templates)

    meta_model.layers = list(map(narrowed, meta_model.layers))


def _module(rule: Rule) -> str:
    return rule.targets[0].rpartition(".")[0]


def _narrow(view: Checkpoint, checkpoint: Checkpoint, rule: Rule, total: int, own: range) -> None:
    """Give the view the rule's sources for the `own` experts."""
    for key in rule.sources:
        if len(rule.sources) < total or not (number := _NUMBER.fullmatch(key)):  # a stack of all the experts
            for name in checkpoint.encoded[key].sources if key in checkpoint.encoded else [key]:
                view.stored[name] = _rows(checkpoint.stored[name], own)
            view.tensors[key] = _rows(checkpoint.tensors[key], own)
        elif int(number[2]) < len(own):  # the first experts' names stand for the own ones
            other = f"{number[1]}{int(number[2]) + own.start}{number[3]}"
            view.tensors[key] = checkpoint.tensors[other]
            if other in checkpoint.encoded:
                view.encoded[key] = checkpoint.encoded[other]
            else:
                view.encoded.pop(key, None)
                view.stored[key] = checkpoint.stored[other]


def _rows(stack: StoredTensor, own: range) -> StoredTensor:
    start = stack.start + own.start * (stack.nbytes // stack.shape[0])
    return stack._replace(start=start, shape=(len(own), *stack.shape[1:]))


def _checked(rule: Rule | None, targets: tuple[str, ...], stored: dict[str, Tensor], templates: Any) -> Rule:
    built = rule.build([stored[key] for key in rule.sources]) if rule else []
    if rule is None or [tensor.shape for tensor in built] != [templates[name].shape for name in targets]:
        raise ValueError(f"--expert-parallel cannot read a share of {targets[0]}, which is not stored expert by expert")
    return rule
