"""Writes a transformers model as an MXFP4 checkpoint whose weights are those that training and rollouts used."""

import os
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from posttrain import internals
from posttrain.internals import own_modules
from posttrain.quant import layouts
from posttrain.quant.layouts import Layout
from posttrain.quant.selection import input_dim, is_experts, join, named_modules, own_class, unwrapped
from posttrain.quant.shards import INDEX, write_shards
from posttrain.quant.weights import Dense, Quantized, is_sharded, list_weights

_VERSION_KEY = "posttrain_mxfp4_version"
# Entries of a config that describe the checkpoint that its model came from.
_OF_THE_SOURCE = ("quantization_config", "expert_dtype", "mxfp4_layout", "transformers_weights")
# transformers stops at a name that is no file's, and quotes it. It would otherwise leave the experts random.
_NOT_FOR_TRANSFORMERS = {"transformers_weights": "transformers cannot read these experts; use load_mxfp4 or vLLM"}


class StoredGroup(NamedTuple):
    """`convert` turns the tensors that a model calls `names` into those that a dense checkpoint calls `keys`."""

    names: tuple[str, ...]
    keys: tuple[str, ...]
    convert: Callable[[list[Tensor]], list[Tensor]]
    dtype: torch.dtype  # in which they are stored, unless they are packed


class WeightWriter:
    """Gives a model's weights as a layout stores them, a group at a time. `bare` is the model without its weights."""

    def __init__(
        self, bare: Any, weights: Mapping[str, Dense | Quantized], groups: Sequence[StoredGroup], layout: Layout
    ) -> None:
        self._bare, self._weights, self._groups, self._layout = bare, weights, groups, layout
        alone = {group.names[0]: group.keys for group in groups if len(group.names) == 1}
        quantized = {name: keys for name, keys in alone.items() if isinstance(weights[name], Quantized)}
        self.packed = layouts.packable(layout, quantized, bare.state_dict())
        for module_name, module in named_modules(bare):
            if layout == "dense" or not is_experts(module):
                continue
            if (name := join(module_name, "down_proj")) not in self.packed:
                raise ValueError(
                    f"readers of the {layout} layout expect all experts to be packed, and {module_name} is not "
                    "quantized; enable QAT on it, or pass layout='dense'"
                )
            if layout != "gpt-oss":
                layouts.expert_spelling(name, quantized[name][0])

    def config_entries(self, other_matrices: Iterable[str] = ()) -> dict[str, Any]:
        """What declares the layout. `other_matrices` are unpacked ones that the model lacks or calls otherwise."""
        matrices, shapes = matrix_names(self._bare), self._bare.state_dict()
        names = matrices - self.packed
        keys = (key for group in self._groups if names.issuperset(group.names) for key in group.keys)
        dense = {*names, *(layouts.stored_key(self._layout, key) for key in keys), *other_matrices}
        entries = layouts.config_entries(self._layout, self._bare.config, dense)
        has_experts = self._layout == "compressed-tensors" and any(shapes[name].ndim == 3 for name in matrices)
        return entries | _NOT_FOR_TRANSFORMERS if has_experts and not _joins_experts(self._bare) else entries

    @contextmanager
    def tensors(self) -> Iterator[Iterator[tuple[str, Tensor]]]:
        """Every rank of a sharded model must enter. Only the one that writes iterates, and it may stop early."""
        gathered = ([self._read(name, group.dtype) for name in group.names] for group in self._groups)
        try:
            yield self._stored(gathered)
        finally:
            deque(gathered, maxlen=0)

    def _read(self, name: str, dtype: torch.dtype) -> Any:
        weight = self._weights[name]
        if isinstance(weight, Dense):
            return weight.read().to(dtype)
        if name in self.packed:
            return weight.read()
        return weight.read().dequantize(dtype).movedim(-1, input_dim(weight.module))

    def _stored(self, gathered: Iterator[list[Any]]) -> Iterator[tuple[str, Tensor]]:
        for group in self._groups:
            for key, tensor in self._converted(group, next(gathered)):
                yield layouts.stored_key(self._layout, key), tensor
            del tensor  # before the next group arrives

    def _converted(self, group: StoredGroup, values: list[Any]) -> Iterable[tuple[str, Tensor]]:
        if group.names[0] in self.packed:
            return layouts.packed_tensors(self._layout, group.names[0], group.keys[0], values[0])
        return zip(group.keys, group.convert(values), strict=True)


def matrix_names(model: Any) -> set[str]:
    return {
        name
        for name, tensor in model.state_dict().items()
        if layouts.is_matrix(name, tensor)
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
    }


def conversion_operations(model: Any) -> list[Any]:
    """All that transformers may do to this architecture's tensors as it loads them."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return [operation for step in get_model_conversion_mapping(model) for operation in getattr(step, "operations", ())]


def _joins_experts(model: Any) -> bool:
    """Whether transformers reads the architecture's experts one by one."""
    from transformers.core_model_loading import MergeModulelist

    return any(isinstance(operation, MergeModulelist) for operation in conversion_operations(model))


def export_mxfp4(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    layout: Layout | None = None,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = 5 << 30,
) -> None:
    """Write config and safetensors in the layout that serving engines expect of the architecture.

    The weights that have QAT on or are packed (without any, the experts) are stored in MXFP4. One that the layout
    cannot pack is stored dense, with its MXFP4 values; with `layout="dense"` all are. Other parameters take `dtype`, or
    else the one that the model computes with. An earlier export in `folder` is replaced, and other weights never are.
    If the model is sharded, every rank must make the call; rank 0 writes.
    """
    model = _transformers_model(model)
    if layout not in (None, "dense", native := layouts.native_layout(model.config)):
        raise ValueError(f"layout must be {native!r} or 'dense' for this architecture, got {layout!r}")
    weights = list_weights(model, dtype)
    dtype = dtype or _usual_dtype(weights)
    config = deepcopy(model.config)
    for key in _OF_THE_SOURCE:
        vars(config).pop(key, None)
    with torch.device("meta"):
        twin: Any = own_class(model)(deepcopy(config))
    _check_plain(twin, weights)

    writer = WeightWriter(twin, weights, list(_default_groups(twin, weights, dtype)), layout or native)
    config.update({"dtype": dtype, "architectures": [type(twin).__name__], **writer.config_entries()})
    generation = model.generation_config if model.can_generate() else None

    sharded = next(filter(is_sharded, model.parameters()), None)
    writes = sharded is None or dist.get_rank() == 0
    failed = torch.tensor(int(writes), device="cpu" if sharded is None else sharded.device_mesh.device_type)
    try:
        with writer.tensors() as tensors:
            if writes:
                _write(Path(folder), config, generation, tensors, max_shard_bytes)
                failed.zero_()
    finally:
        if sharded is not None:
            dist.broadcast(failed, src=0)
    if failed:
        raise ValueError(f"rank 0 could not export to {folder}; its error says why")


def _transformers_model(model: nn.Module) -> Any:
    model = unwrapped(model)
    if any("base_layer" in own_modules(module) for _, module in named_modules(model)):
        raise ValueError("cannot export a model with adapters; merge them first, with merge_and_unload()")
    if "config" not in vars(model) or not hasattr(type(model), "save_pretrained"):
        raise ValueError(f"export_mxfp4 takes a transformers model, got {type(model).__name__}")
    return model


def _usual_dtype(weights: Mapping[str, Dense | Quantized]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights.values():
        if isinstance(weight, Dense) and weight.dtype.is_floating_point:
            sizes[weight.dtype] += weight.shape.numel()
    return sizes.most_common(1)[0][0]


def _check_plain(twin: Any, weights: Mapping[str, Dense | Quantized]) -> None:
    expected = twin.state_dict().keys()
    if odd := (weights.keys() - expected) | (expected - weights.keys() - twin.all_tied_weights_keys.keys()):
        raise ValueError(f"cannot export: the model and the one that its config describes differ in {min(odd)}")


def _default_groups(twin: Any, weights: Mapping[str, Dense | Quantized], dtype: torch.dtype) -> Iterator[StoredGroup]:
    """As `save_pretrained` stores a fresh model. A loaded one would undo its loading, and quantize itself again."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, WeightConverter, revert_weight_conversion

    # What transformers would otherwise work out from all the modules, again for each group.
    conversions = get_model_conversion_mapping(twin, add_legacy=False)
    internals.set_weight_conversions(twin, [step for step in conversions if not isinstance(step, PrefixChange)])
    reverses = [step.reverse_transform() for step in conversions[::-1] if isinstance(step, WeightConverter)]
    joined: dict[str, list[str]] = {}  # a checkpoint may join several of a model's tensors into one
    for name in weights:
        matches = (reverse.rename_source_key(name) for reverse in reverses)
        joined.setdefault(next((key for key, pattern in matches if pattern), name), []).append(name)

    def revert(names: list[str], tensors: list[Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(twin, dict(zip(names, tensors, strict=True)))

    def convert(names: list[str], tensors: list[Tensor]) -> list[Tensor]:
        return list(revert(names, tensors).values())

    shapes = twin.state_dict()
    for names in joined.values():
        first, keys = weights[names[0]], tuple(revert(names, [shapes[name] for name in names]))
        yield StoredGroup(
            tuple(names), keys, partial(convert, names), first.dtype if isinstance(first, Dense) else dtype
        )


def _write(folder: Path, config: Any, generation: Any, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """The folder's content changes only when every file is complete."""
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"cannot export to {folder}: it is not a folder")
    earlier = sorted(folder.glob("model*.safetensors"))
    for path in (*earlier, *folder.glob("pytorch_model*.bin")):
        if not _is_export(path):
            raise ValueError(f"cannot export to {folder}: it holds other weights ({path.name}), which would be lost")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as temporary:
        stage = Path(temporary)
        config.to_json_file(stage / "config.json")  # `save_pretrained` would drop transformers_weights
        if generation is not None:
            generation.save_pretrained(stage)
        write_shards(stage, tensors, shard_bytes, **{_VERSION_KEY: "1"})
        # Without a config, a folder that a crash leaves half replaced cannot be loaded by mistake.
        for path in (folder / "config.json", folder / INDEX, *earlier):
            path.unlink(missing_ok=True)
        for path in sorted(stage.iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(folder / path.name)


def _is_export(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return _VERSION_KEY in (file.metadata() or {})
    except SafetensorError:
        return False
