"""A stored LoRA adapter: as one more weight group of a meta model, or merged into its base's weights as they load."""

import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from posttrain.internals import own_buffers, own_modules, own_parameters
from posttrain.models.architecture import is_multimodal, plain_name, source_model, text_model
from posttrain.models.head import output_layer
from posttrain.models.loading.checkpoint import Checkpoint, explained
from posttrain.models.loading.meta_model import MetaModel, WeightGroup, placeholder, put, slot_of
from posttrain.models.loading.rules import Rule
from posttrain.models.lora import import_peft, keep_experts_low_rank

KEY_PREFIX = "base_model.model."
# What peft's wrappers add to the names of the tensors inside them.
_WRAPPING = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save\.default)(?=\.)")
_Slot = tuple[nn.Module, str]


class Adapter:
    """Wraps the meta model in place, so it has to come before `MetaModel.finish`."""

    def __init__(self, checkpoint: Checkpoint, meta_model: MetaModel, device: torch.device) -> None:
        self._device, model = device, meta_model.model
        dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        self._wrapped = _Wrapped(checkpoint, meta_model.frame.checkpoint.resized_from, model, meta_model.config)
        # A tensor that replaces one of the base's takes its dtype. LoRA's own stay in float32, as peft keeps them.
        templates = {
            key: torch.empty(checkpoint.tensors[key].shape, dtype=dtypes.get(_bare(name), torch.float32), device="meta")
            for key, name in self._wrapped.names.items()
        }
        self.group = WeightGroup(checkpoint, [Rule((key,), (key,), list) for key in templates], templates)
        meta_model.overridden = self._wrapped.supplied
        head = set(output_layer(model).modules())
        self.changes_head = any(module in head for module, _ in self._wrapped.supplied)
        self.attach(templates.values())
        keep_experts_low_rank(model)

    def attach(self, tensors: Iterable[Tensor]) -> None:
        self._wrapped.fill(dict(zip(self.group.templates, tensors, strict=True)))

    def detach(self) -> None:
        for slot in self._wrapped.supplied:
            put(*slot, placeholder(getattr(*slot), self._device))


class Merger:
    """Holds an adapter on a model without weights, so that those can pass through it one at a time.

    By the name of the model's tensor, `replacements` has those that it stores whole, and `layers` what adapts one.
    """

    def __init__(
        self, checkpoint: Checkpoint, resized_from: int | None, config: Any, with_towers: bool = False
    ) -> None:
        model = (source_model if with_towers else text_model)(config, torch.float32)
        if checkpoint.adapter_config.get("lora_bias"):
            raise ValueError(f"the adapter {checkpoint.source} has lora_bias; merge it into its base first")
        own = _slots(model)
        wrapped = _Wrapped(checkpoint, resized_from, model, config)
        self.names, self.settings = wrapped.names, wrapped.settings
        if with_towers and (strays := _stored_names(checkpoint).keys() - self.names):
            raise ValueError(f"the base model has no place for {min(strays)} of the adapter {checkpoint.source}")
        for slot, tensor in own.items():  # peft moves an adapter's tensors to where the base's are
            put(*slot, placeholder(tensor, torch.device("cpu")))
        wrapped.fill({key: tensor.float() for key, tensor in checkpoint.load(list(wrapped.names)).items()})
        self.replacements: dict[str, Tensor] = {}
        self.layers: dict[str, Any] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if "base_layer" in own_modules(module):
                self.layers[_bare(f"{name}.{getattr(module, 'parameter_name', 'weight')}")] = module
            for attribute, tensor in (own_parameters(module) | own_buffers(module)).items():
                if (module, attribute) in wrapped.supplied and "original_module" not in name:
                    self.replacements[_bare(f"{name}.{attribute}")] = tensor.detach()

    def changes(self, name: str) -> bool:
        return name in self.replacements or name in self.layers

    @torch.no_grad()
    def merged(self, name: str, tensor: Tensor) -> Tensor:
        """A new tensor, unless the adapter leaves this one as it is."""
        if not self.changes(name):
            return tensor
        values = self.replacements.get(name, tensor).to(tensor.device, torch.float32, copy=True)
        if (layer := self.layers.get(name)) is not None:
            values = _merge(layer, name.rpartition(".")[2], values)
        return values.to(tensor.dtype)


def adapts_towers(checkpoint: Checkpoint, config: Any) -> bool:
    if not is_multimodal(config):
        return False
    return len(_model_names(checkpoint, text_model(config, torch.float32), True)) < len(_stored_names(checkpoint))


def adapter_vocab_size(checkpoint: Checkpoint, config: Any) -> int:
    """The rows that the embedding had when the adapter was trained, which its config does not state."""
    model = text_model(config, torch.float32)
    names = {module: plain_name(name) for name, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names[output_layer(model)]
    axes = {
        f"{embedding}.weight": 0,
        f"{head}.weight": 0,
        f"{embedding}.lora_embedding_A": 1,
        f"{head}.lora_B.weight": 0,
    }
    for key, tensor in checkpoint.tensors.items():
        if (axis := axes.get(plain_name(_bare(key.removeprefix(KEY_PREFIX))))) is not None:
            return tensor.shape[axis]
    tokens = checkpoint.adapter_config.get("trainable_token_indices") or []
    lists = tokens.values() if isinstance(tokens, dict) else [tokens]
    return max([config.get_text_config().vocab_size, *(index + 1 for indices in lists for index in indices)])


class _Wrapped:
    """peft's layers on a meta model, in place. `names` has the model's name for each stored tensor that it takes, and
    `supplied` the places that those fill.
    """

    def __init__(self, checkpoint: Checkpoint, resized_from: int | None, model: Any, config: Any) -> None:
        with explained("an adapter", checkpoint.source, RuntimeError, TypeError, KeyError):
            self.names = _model_names(checkpoint, model, is_multimodal(config))
            own = set(_slots(model))
            self._ties = [[slot_of(model, name) for name in pair] for pair in model.all_tied_weights_keys.items()]
            self.settings = _settings(checkpoint, model, self.names)
            self._model = wrap(model, self.settings)
            before = _slots(model)
            self.fill({key: tensor.float() for key, tensor in checkpoint.meta_tensors().items() if key in self.names})
            self.supplied = {slot for slot, tensor in _slots(model).items() if tensor is not before.get(slot)}
            if before.keys() - own - self.supplied:
                raise ValueError("it lacks tensors for some of the modules that its config targets")
            if resized_from is not None:
                self._check_new_rows(model, resized_from)

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        state = {KEY_PREFIX + self.names[key]: tensor for key, tensor in tensors.items()}
        before = {slot: getattr(*slot) for pair in self._ties for slot in pair}
        result = import_peft().set_peft_model_state_dict(self._model, state, low_cpu_mem_usage=True)
        for key in result.unexpected_keys:
            # With a resized embedding, peft saves its trainable tokens once more under the tied head's name.
            if not (self._ties and key.endswith(".trainable_tokens_delta")):
                raise ValueError(f"the base model has no place for {key}")
        for pair in self._ties:  # a tied tensor may be stored under only one of its names
            filled = [slot for slot in pair if getattr(*slot) is not before[slot]]
            if len(filled) == 1:
                for slot in pair:
                    put(*slot, getattr(*filled[0]))

    def _check_new_rows(self, model: Any, old_rows: int) -> None:
        new_rows = set(range(old_rows, model.config.get_text_config().vocab_size))
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            inside = dict(layer.named_modules())
            is_stored = any(
                (module, "weight") in self.supplied for name, module in inside.items() if "lora_" not in name
            )
            trained = inside["token_adapter"].token_indices["default"] if "token_adapter" in inside else ()
            if not is_stored and new_rows - set(trained):
                raise ValueError(
                    f"it was trained with {len(new_rows)} added tokens, but lacks their rows of the embedding or the "
                    "head; save it with save_embedding_layers=True"
                )


def _stored_names(checkpoint: Checkpoint) -> dict[str, str]:
    """By key. Beside a resized embedding, peft saves a second copy under a name that it does not read itself."""
    return {key: key.removeprefix(KEY_PREFIX) for key in checkpoint.tensors if ".modules_to_save." not in key}


def _model_names(checkpoint: Checkpoint, model: Any, may_have_towers: bool) -> dict[str, str]:
    """An adapter may have been trained on a wrapper's class or on its text side's. Missing towers are left out."""
    names = _stored_names(checkpoint)
    if not may_have_towers:
        return names
    roots: dict[str, str] = {}
    for name in (modules := dict(model.named_modules())):
        roots.setdefault(plain_name(name).partition(".")[0], name)
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    translated = {}
    for key, name in names.items():
        root, _, rest = plain_name(name).partition(".")
        if root in roots:
            name = f"{roots[root]}.{rest}"
            is_current = _bare(name).partition(".lora_")[0] in modules or _bare(name).rpartition(".")[0] in modules
            translated[key] = name if is_current else rename_source_key(name, renamings, [])[0]
    if not translated:
        raise ValueError("none of its tensors is for the base's text model")
    return translated


def _settings(checkpoint: Checkpoint, model: Any, names: Mapping[str, str]) -> dict[str, Any]:
    """The adapter's config, with its names of modules made to fit this model."""
    settings = dict(checkpoint.adapter_config)
    if settings.get("peft_type") != "LORA" or settings.get("alora_invocation_tokens"):
        raise ValueError("only plain LoRA adapters and DoRA are supported; merge it into its base first")
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise ValueError(f"its {settings['init_lora_weights']} initialisation changed the base; merge it first")
    if names != _stored_names(checkpoint) or is_multimodal(model.config):
        settings |= _exact_targets(settings, model, set(map(_bare, names.values())))
        settings |= _exact_patterns(settings, model, names)
    return settings | {"init_lora_weights": False, "base_model_name_or_path": None, "revision": None}


def _exact_targets(settings: Mapping[str, Any], model: nn.Module, stored: set[str]) -> dict[str, Any]:
    """Patterns that were written for another class may match too much or nothing here. The tensors tell the truth."""
    targets: dict[str, Any] = dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"])
    if isinstance(tokens := settings.get("trainable_token_indices"), dict):
        targets["trainable_token_indices"] = {plain_name(name): indices for name, indices in tokens.items()}
    parameters = list(map(plain_name, settings.get("target_parameters") or ()))
    adapted = {_adapted_module(name) for name in stored if ".lora_" in name}
    endings = tuple(map(plain_name, settings.get("modules_to_save") or ()))
    saved = [name for name, _ in model.named_modules() if name.endswith(endings)]
    return targets | {
        "target_parameters": parameters or None,
        "target_modules": [name for name in adapted if not _holds(model, name, parameters)],
        "modules_to_save": [name for name in saved if any(key.startswith(f"{name}.") for key in stored)] or None,
    }


def _exact_patterns(settings: Mapping[str, Any], model: nn.Module, names: Mapping[str, str]) -> dict[str, Any]:
    """Ranks and alphas by this model's full names. Their patterns are matched against the names that were stored."""
    stored_as = {_adapted_module(name): _adapted_module(key) for key, name in names.items() if ".lora_" in key}
    for name, _ in model.named_parameters():  # experts are adapted by their weights' names
        module, _, attribute = name.rpartition(".")
        if module in stored_as and attribute not in ("weight", "bias"):
            stored_as[name] = f"{stored_as[module]}.{attribute}"
    exact: dict[str, Any] = {"rank_pattern": {}, "alpha_pattern": {}}
    for option, by_name in exact.items():
        by_pattern = settings.get(option) or {}
        for name, stored in stored_as.items():
            if (pattern := import_peft().utils.other.get_pattern_key(by_pattern, stored)) in by_pattern:
                by_name[f"^{re.escape(name)}"] = by_pattern[pattern]
    return exact


def _adapted_module(key: str) -> str:
    return _bare(key.removeprefix(KEY_PREFIX)).partition(".lora_")[0]


def _holds(model: nn.Module, module_name: str, parameters: Iterable[str]) -> bool:
    """Whether the module is adapted through one of these parameters."""
    module = dict(model.named_modules()).get(module_name, nn.Module())
    return any(f".{module_name}.{own}".endswith(f".{name}") for own in own_parameters(module) for name in parameters)


def wrap(model: Any, settings: Mapping[str, Any]) -> Any:
    """peft's layers on a meta model, in place."""
    peft = import_peft()
    config = peft.PeftConfig.from_peft_type(**deepcopy(settings))
    with torch.device("meta"):
        wrapped = peft.PeftModel(model, config, low_cpu_mem_usage=True).eval()
    for module in model.modules():  # copies of rows of the base, which has no values yet; only unmerging needs them
        own_modules(module).get("trainable_tokens_original", {}).clear()
    return wrapped


def _merge(layer: Any, attribute: str, weight: Tensor) -> Tensor:
    """peft's own merge, with the weight lent to its layer meanwhile."""
    base = layer.get_base_layer()
    template = getattr(base, attribute)
    put(base, attribute, weight)
    for name, child in layer.named_children():
        if name != "base_layer":
            child.to(weight.device)
    layer.merge()
    merged = getattr(base, attribute).detach()
    layer.merged_adapters.clear()
    put(base, attribute, template)
    return merged


def _bare(name: str) -> str:
    return _WRAPPING.sub("", name)


def _slots(model: nn.Module) -> dict[_Slot, Tensor]:
    """Of all that a checkpoint would hold."""
    return {slot_of(model, name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}
