"""Supports and routings as servers send them, turned into the fields that `LocalEngine` gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from posttrain.rollout.request import Request
from posttrain.rollout.servers.http import ServerError

# Servers keep the tokens that tie with the last of the top k, and in 16 bits ties are common.
_LEAST_ROOM_FOR_TIES = 32


class ExtraFields:
    """`model` is one of the served architecture. Only its structure is read, so it may be on the meta device."""

    def __init__(self, support: int | None = None, routing: bool = False, model: Any = None) -> None:
        if support is not None and (type(support) is not int or support < 1):
            raise ValueError(f"keep_support must be a positive integer, got {support!r}")
        self.support, self.routing = support, routing
        self._width = support + max(support, _LEAST_ROOM_FOR_TIES) if support else 0
        if routing:
            if model is None:
                raise ValueError("keep_routing needs model=, since a server does not say which layers have experts")
            from posttrain.models.routing import routed_depths  # loads torch

            self._depths = routed_depths(model)
            self.depth: int = model.config.get_text_config().num_hidden_layers

    def wants_support(self, request: Request) -> bool:
        return bool(self.support) and request.truncates

    def check(self, request: Request) -> None:
        if self.support and request.truncates and not (request.top_k and request.top_k <= self.support):
            raise ValueError(
                f"request {request.id!r} has top_k={request.top_k} and top_p={request.top_p}, "
                f"but keep_support is {self.support}; give it a top_k within that"
            )
        if self.routing and request.stop_strings:
            raise ValueError(
                f"request {request.id!r}: a server sends the routing only if it ends the request itself, "
                "so keep_routing needs stop_ids instead of stop_strings"
            )

    def check_server(self, url: str, settings: Mapping[str, Any]) -> None:
        if self.routing and not settings.get("enable_return_routed_experts", True):
            raise ValueError(f"keep_routing needs {url} to be started with --enable-return-routed-experts")

    def support_field(self, request: Request, token_ids: Sequence[int], masks: Any) -> np.ndarray:
        field = np.full((len(token_ids), self._width), -1, np.int32)
        if not (token_ids and self.wants_support(request)):
            return field
        if masks is None:
            raise ValueError(
                "the server sends no sampling masks, which keep_support needs (vLLM: --return-sampling-mask)"
            )
        if len(masks) < len(token_ids) or any(token not in mask for token, mask in zip(token_ids, masks, strict=False)):
            raise ServerError("a server sent sampling masks that are not those of its tokens")
        for row, mask in zip(field, masks, strict=False):
            if len(mask) > self._width:  # sampling again would favour the tokens that come without ties
                raise ValueError(f"ties left {len(mask)} tokens to draw from, too many for keep_support={self.support}")
            row[: len(mask)] = mask
        return field

    def routing_field(self, experts: np.ndarray | None, positions: int) -> np.ndarray:
        """From [positions, all layers or MoE layers, k]."""
        if experts is None:
            raise ValueError("the server sends no routing; start it with --enable-return-routed-experts")
        if experts.ndim != 3 or len(experts) < positions or experts.shape[1] not in (self.depth, len(self._depths)):
            raise ValueError(
                f"the server sent routing of the shape {list(experts.shape)}, "
                f"which is not that of {positions} positions in a model of {self.depth} layers"
            )
        experts = experts[:positions, self._depths if experts.shape[1] == self.depth else slice(None)].astype(np.int16)
        if experts.shape[2] > 1:  # what a server did not capture stays zero, which no router would choose twice
            experts[~experts.any(2)] = -1
        return experts
