"""Puts the MXFP4 indexer into transformers' DeepSeek-V4, without changing its modules or parameters.

The model's own indexer still projects, compresses and applies RoPE, which differs between transformers releases. It is
stopped where it would call its scorer, and the selection is made here.
"""

import inspect
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from posttrain.patching import Forward, Kind, find_patch, patch, unpatch
from posttrain.quant.indexer.keys import as_records, from_records, pack_keys
from posttrain.quant.indexer.scores import attention_kl, check_heads, index_scores, select_keys

Loss = Literal["sparse", "dense"] | None


def attach_indexer(model: nn.Module, loss: Loss = None) -> None:
    """Select keys in every sparse-attention layer by MXFP4 queries and keys and bf16 scores, and cache keys packed.

    With a `loss`, each forward pass with gradients also prepares `indexer_loss`. "sparse" takes it over the selected
    keys. "dense" warms up an untrained indexer: the model attends to every visible key, and the loss covers them all.
    Calling this again changes `loss`.
    """
    if loss not in (None, "sparse", "dense"):
        raise ValueError(f"loss must be None, 'sparse' or 'dense', got {loss!r}")
    layers = _sparse_layers(model)
    for _, indexer in layers:
        check_heads(indexer.num_heads, indexer.head_dim)
    detach_indexer(model)
    for attention, indexer in layers:
        patch(indexer, Kind.INDEXER, _Selector(attention, indexer, loss))


def detach_indexer(model: nn.Module) -> None:
    """Go back to the model's own indexer. Caches that were filled while attached cannot be continued."""
    for selector in _selectors(model):
        selector.remove()


def indexer_loss(model: nn.Module, mask: Tensor | None = None, reduction: Literal["mean", "sum"] = "mean") -> Tensor:
    """KL(attention || indexer) of the latest forward pass: the layers' mean, over the tokens in `mask` [B, S].

    Its gradient reaches the indexers' parameters and no others. It can be taken once for each pass. In a packed row,
    a token counts once for each sample that shares it.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
    selectors = _selectors(model)
    if not selectors or selectors[0].loss is None:
        raise ValueError("indexer_loss needs attach_indexer(model, loss='sparse') or loss='dense' first")
    layers = [selector.per_token for selector in selectors if selector.per_token is not None]
    if not layers:
        raise ValueError(
            "no indexer loss is waiting: it needs a new forward pass with gradients enabled, no cached prefix or "
            "static cache, and use_reentrant=False if layers are checkpointed"
        )
    per_token = torch.stack([layer.to(layers[0].device) for layer in layers]).mean(0)
    if mask is not None and mask.shape != per_token.shape:
        raise ValueError(f"mask must be {list(per_token.shape)}, like the tokens, got {list(mask.shape)}")
    for selector in selectors:
        selector.per_token = None
    counts = torch.ones_like(per_token) if mask is None else mask.to(per_token.device, torch.bool).float()
    if (multiplicity := selectors[0].multiplicity) is not None:
        counts = counts * multiplicity.to(counts.device)
    total = (per_token.masked_fill(counts == 0, 0) * counts).sum()
    return total if reduction == "sum" else total / counts.sum().clamp_min(1)


def selector_of(indexer: nn.Module) -> "_Selector | None":
    """What `attach_indexer` gave it, if anything."""
    return find_patch(indexer, Kind.INDEXER)


def head_weights(scorer: Any, hidden: Tensor) -> Tensor:
    """fp32 [B, S, heads], with both of the scorer's scales."""
    return scorer.weights_proj(hidden).float() * (scorer.weights_scaling * scorer.softmax_scale)


def _sparse_layers(model: nn.Module) -> list[tuple[nn.Module, Any]]:
    """Each attention module that has an indexer, with it."""
    found = ((module, getattr(getattr(module, "compressor", None), "indexer", None)) for module in model.modules())
    # A wrapper that forwards attributes would otherwise be counted beside the module within it.
    layers = list({indexer: (module, indexer) for module, indexer in found if hasattr(indexer, "scorer")}.values())
    if not layers:
        raise ValueError(f"{type(model).__name__} has no DeepSeek-V4 compressed sparse attention layer")
    return layers


def _selectors(model: nn.Module) -> list["_Selector"]:
    return [selector for _, indexer in _sparse_layers(model) if (selector := selector_of(indexer))]


class _ScorerReached(Exception):
    """Carries the scorer's arguments out of the model's own indexer."""


def _stop_at_scorer(scorer: nn.Module, arguments: tuple[Tensor, ...]) -> NoReturn:
    raise _ScorerReached(*arguments)


class _PackingCache:
    """Stands in for a cache, its list of layers or one layer, and packs indexer keys on their way in.

    The packed keys stay in the model's own cache, which reorders, repeats and crops them with everything else.
    """

    def __init__(self, inner: Any, new_keys: list[Tensor]) -> None:
        self._inner, self._new_keys = inner, new_keys

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __getitem__(self, index: int) -> "_PackingCache":
        return _PackingCache(self._inner[index], self._new_keys)

    @property
    def layers(self) -> "_PackingCache":
        return _PackingCache(self._inner.layers, self._new_keys)

    def update_compressed_states(self, keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._inner.update_compressed_states(self._pack(keys), *args, **kwargs)

    def update_compressor_states(self, name: str, keys: Tensor) -> Tensor:
        """What earlier transformers releases call, on a layer."""
        return self._inner.update_compressor_states(name, self._pack(keys))

    def _pack(self, keys: Tensor) -> Tensor:
        self._new_keys.append(keys)
        return as_records(pack_keys(keys))


class _Selector:
    """One indexer's patch."""

    def __init__(self, attention: nn.Module, indexer: Any, loss: Loss) -> None:
        self.indexer, self.loss = indexer, loss
        self.per_token: Tensor | None = None
        self.multiplicity: Tensor | None = None
        self._offered: tuple[Tensor | None, Tensor | None] = None, None
        self._awaiting_attention: tuple[Tensor, Tensor | None, int] | None = None
        self._names = list(inspect.signature(type(indexer).forward).parameters)[1:]
        self._hooks = [indexer.scorer.register_forward_pre_hook(_stop_at_scorer)]
        if loss:
            self._hooks.append(attention.register_forward_hook(self._compare_with_attention))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model leaves the autograd graph behind."""
        return vars(self) | {"per_token": None, "_offered": (None, None), "_awaiting_attention": None}

    def offer(self, per_token: Tensor, multiplicity: Tensor | None) -> None:
        """The loss of the attention call under way, from an attention that does not write out its weights."""
        self._offered = per_token, multiplicity

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        unpatch(self.indexer, Kind.INDEXER)

    def __call__(self, indexer: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        learning = self.loss is not None and torch.is_grad_enabled()
        with torch.set_grad_enabled(learning):
            queries, keys, new_keys, hidden = self._run_up_to_scorer(forward, arguments)
            weights = head_weights(indexer.scorer, hidden)
        visible = _visible_tokens(arguments, queries.shape[1]).to(queries.device) // indexer.compress_rate
        packed = from_records(keys) if keys.dtype == torch.uint8 else keys
        count = keys.shape[1]

        if self.loss == "dense":
            every = torch.arange(count, device=keys.device)
            selected = torch.where(every < visible[..., None], every, -1).expand(len(keys), -1, -1)
        else:
            selected = select_keys(queries, packed, weights, min(indexer.index_topk, count), visible)

        if learning and new_keys.shape[1] == count:
            among = selected if self.loss == "sparse" else None
            scores = index_scores(queries, new_keys, weights, visible, among=among, dtype=torch.float32)
            self._awaiting_attention = scores, among, count
        return selected

    def _run_up_to_scorer(self, forward: Forward, arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The queries, all keys (records, if there is a cache), this pass's keys unrounded, and the hidden states."""
        new_keys: list[Tensor] = []
        changed = {name: arguments[name].detach() for name in ("hidden_states", "q_residual")}
        for name in ("cache", "past_key_values"):
            if arguments.get(name) is not None:
                changed[name] = _PackingCache(arguments[name], new_keys)
        try:
            forward(**arguments | changed)
        except _ScorerReached as reached:
            queries, keys, hidden = reached.args
            return queries, keys, new_keys[0] if new_keys else keys, hidden
        raise RuntimeError(f"{type(self.indexer).__name__} did not call its scorer")

    def _compare_with_attention(self, attention: nn.Module, arguments: Any, output: tuple[Tensor, Any]) -> None:
        awaiting, self._awaiting_attention = self._awaiting_attention, None
        (per_token, multiplicity), self._offered = self._offered, (None, None)
        if awaiting is not None:
            scores, among, count = awaiting
            if output[1] is None:
                raise ValueError("the indexer's loss needs attention weights: use attn_implementation='eager'")
            # Compressed keys come after the sliding window's.
            mass = output[1].detach()[..., output[1].shape[-1] - count :].sum(1, dtype=torch.float32)
            per_token = attention_kl(scores, mass if among is None else mass.gather(2, among.clamp_min(0)))
        # A checkpointed layer runs again during the backward pass. That must do the same work, but leave no loss.
        if torch.compiler.is_compiling() or not ModuleTracker().is_bw:
            self.per_token, self.multiplicity = per_token, multiplicity


def _visible_tokens(arguments: dict[str, Any], count: int) -> Tensor:
    """How many tokens each query has seen, itself included, by the model's own rule."""
    if "attention_mask" not in arguments:
        return arguments["position_ids"] + 1
    # Here the mask is a running count of real tokens. It stands still at padding, which sees nothing.
    running = arguments["attention_mask"][:, -count - 1 :]
    return running[:, 1:].masked_fill(running.diff(dim=1) == 0, 0)
