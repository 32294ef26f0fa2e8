"""What one rank needs in each phase of a step, on its device, its host and the disk. No weight is read for it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from posttrain.export import SHARD_BYTES, check_export
from posttrain.losses.workspace import CUDA_BUDGET, chunk_height, default_budget, padded
from posttrain.memory import GIB
from posttrain.models.activations import Activations, measure_activations
from posttrain.models.decoding.pages import PAGE
from posttrain.models.head import output_layer
from posttrain.models.loading.meta_model import MetaModel
from posttrain.quant.qat import qat_setting
from posttrain.rollout.local.engine import CPU_DEFAULTS, GPU_DEFAULTS
from posttrain.teachers.pool import PARTS_AHEAD
from posttrain.teachers.teacher import Teacher, loading_bytes
from posttrain.training.checkpoints import FILE_BYTES
from posttrain.training.config import REFERENCE, TrainingConfig
from posttrain.training.dataset import Dataset
from posttrain.training.policy import adapt, choose_trained

Uses = dict[str, float]  # bytes, by what they hold

_MXFP4_BYTES = 17 / 32
# A layer's forward pass holds this many of its largest tensor at once, and its backward pass this many gradients.
_FORWARD_TENSORS, _BACKWARD_TENSORS = 4.5, 2
_AUTOCAST_GROWTH = 1.2  # without FSDP2 the residual stream stays in fp32, and each matmul keeps its own cast of it
# A server's CUDA context, graphs and NCCL buffers, which it keeps while it sleeps, and its processes on the host.
_SERVER_ASLEEP, _SERVER_HOST = 3 * GIB, 6 * GIB
_SERVER_WORKSPACE = 3 * GIB  # its kernels' buffers while it samples, and before that two buckets of new weights
_META = torch.device("meta")


@dataclass(frozen=True)
class Parameters:
    """Numbers of values."""

    total: int
    trained: int
    quantized: int

    @classmethod
    def of(cls, modules: Iterable[nn.Module]) -> "Parameters":
        modules = list(modules)
        weights = {weight for module in modules for weight in module.parameters(recurse=False)}
        settings = [(module, setting) for module in modules if (setting := qat_setting(module))]
        return cls(
            sum(weight.numel() for weight in weights),
            sum(weight.numel() for weight in weights if weight.requires_grad),
            sum(getattr(module, name).numel() for module, setting in settings for name in setting.weights),
        )


@dataclass(frozen=True)
class StudentFootprint:
    whole: Parameters
    layer: Parameters  # the largest
    root: Parameters  # all outside the layers: the embedding, the head and the last norm
    head: Parameters
    largest_tensor: int  # values
    largest_part: int  # bytes that are read from the checkpoint at once
    width: int
    vocab_size: int
    activations: Activations
    routes: int  # experts that a token goes to, in all layers


@dataclass(frozen=True)
class TeachersFootprint:
    """In bytes, of the teachers or the reference model."""

    resident: int  # all of them, with what they share counted once
    largest: int  # one teacher
    largest_part: int  # a layer, an embedding or a head, while it loads
    layer: int
    head: int
    loading_head: int
    heads: int  # how many differ
    per_sample: int  # the most teachers that score one sample
    width: int
    activations: Activations  # of the widest
    is_reference: bool
    sample_themselves: bool  # in a warm-up


@dataclass(frozen=True)
class Footprint:
    student: StudentFootprint
    teachers: TeachersFootprint | None
    longest: int  # tokens in a sample
    typical: float  # the mean of a step's samples, if they are the longest that there are


def measure_footprint(config: TrainingConfig, dataset: Dataset[Any], dtype: torch.dtype, on_gpu: bool) -> Footprint:
    teachers = _teachers(config, dataset, dtype) if dataset.teachers else None
    return Footprint(_student(config, dataset, dtype, on_gpu), teachers, *dataset.longest_samples())


def _student(config: TrainingConfig, dataset: Dataset[Any], dtype: torch.dtype, on_gpu: bool) -> StudentFootprint:
    meta_model = MetaModel(dataset.student.weights, dataset.student.config, dtype, _META)
    model, layers = meta_model.model, meta_model.layer_modules
    # Quantizers read their weights' values, and what they add is counted apart.
    if not config.qat:
        adapt(model, config)
    choose_trained(model, model, config)
    activations = measure_activations(model, layers, expands_kv=on_gpu)
    if config.qat:
        adapt(model, config)
    check_export(model, dataset.student, config.qat)
    in_layers = {module for layer in layers for module in layer.modules()}
    return StudentFootprint(
        whole=Parameters.of(model.modules()),
        layer=max((Parameters.of(layer.modules()) for layer in layers), key=lambda counts: counts.total),
        root=Parameters.of(set(model.modules()) - in_layers),
        head=Parameters.of(output_layer(model).modules()),
        largest_tensor=max(weight.numel() for weight in model.parameters()),
        largest_part=max(part.checkpoint.span(part.sources) for part in meta_model.groups),
        width=_width(model),
        vocab_size=output_layer(model).weight.shape[0],
        activations=activations,
        routes=len(layers) * (getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 0),
    )


def _teachers(config: TrainingConfig, dataset: Dataset[Any], dtype: torch.dtype) -> TeachersFootprint:
    teachers = [Teacher(spec, dtype, _META) for spec in dataset.teachers.values()]
    parts = [teacher.body_parts + teacher.head_parts for teacher in teachers]
    heads = {tuple(part.key for part in teacher.head_parts): teacher.head_parts for teacher in teachers}.values()
    widest = max((teacher.meta_model for teacher in teachers), key=lambda meta_model: _width(meta_model.model))
    warms_up = bool(getattr(config, "teacher_warmup_steps", 0))
    return TeachersFootprint(
        resident=sum({part.key: part.nbytes for own in parts for part in own}.values()),
        largest=max(sum(part.nbytes for part in set(own)) for own in parts),
        largest_part=max(loading_bytes(part) for own in parts for part in own),
        layer=max(part.nbytes for teacher in teachers for part in teacher.meta_model.layers),
        head=max(sum(part.nbytes for part in head) for head in heads),
        loading_head=max(sum(map(loading_bytes, head)) for head in heads),
        heads=len(heads),
        per_sample=dataset.largest("teachers") or len(teachers),
        width=_width(widest.model),
        activations=measure_activations(widest.model.requires_grad_(), widest.layer_modules, expands_kv=False),
        is_reference=list(dataset.teachers) == [REFERENCE] and config.RECIPE != "distill",
        sample_themselves=warms_up and bool(dataset.largest("lacks_completion")),
    )


def _width(model: nn.Module) -> int:
    return output_layer(model).weight.shape[1]


@dataclass(frozen=True)
class Choices:
    """What the memory plan decides. Sizes are in bytes."""

    gradient_checkpointing: bool
    micro_batch_tokens: int
    kv_cache: float  # the engine's budget; it takes less if its requests cannot fill that
    offload_optimizer: bool  # its state waits on the host between updates
    offload_teachers: bool  # none of their weights stay on the device between uses
    teacher_budget: float
    teacher_heads: int  # held at once while training
    wave_tokens: int
    teacher_cache: float  # of the host's memory, for the teachers' hidden states


@dataclass(frozen=True)
class Job:
    config: TrainingConfig
    footprint: Footprint
    device: torch.device
    dtype: torch.dtype
    ranks: int
    sharded: bool

    @staticmethod
    def python_bytes(device: torch.device) -> float:
        """The host memory of a process that has imported the libraries."""
        return (2.0 if device.type == "cuda" else 0.55) * GIB

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_sampler(self) -> bool:
        """On the rank's own device: the local engine, or a server that takes turns with the rank."""
        return getattr(self.config, "engine", None) == "local" or self.shares_with_server

    @property
    def shares_with_server(self) -> bool:
        return getattr(self.config, "shares_gpus", False)

    @property
    def server_weights(self) -> float:
        """Of a server that shares the GPUs, on each of them. SGLang gets dense weights under QAT too."""
        dense = self.footprint.student.whole.total * self.dtype.itemsize
        weights = self._sampler_weights() if getattr(self.config, "engine", None) == "vllm" else dense
        return weights / getattr(self.config, "server_tensor_parallel", 1)

    @property
    def samples_here(self) -> bool:
        return self.has_sampler or bool(self.footprint.teachers and self.footprint.teachers.sample_themselves)

    @property
    def step_tokens(self) -> int:
        """The most that this rank trains on in a step."""
        samples = math.ceil(self.config.batch_size / self.ranks)
        return max(self.footprint.longest, math.ceil(samples * self.footprint.typical))

    @property
    def steps_per_rollout(self) -> int:
        return getattr(self.config, "steps_per_rollout", 1)

    @property
    def rollout_tokens(self) -> int:
        return self.step_tokens * self.steps_per_rollout

    def offloads_teachers(self, choices: Choices) -> bool:
        """Whether any of their weights are loaded for each use."""
        teachers = self.footprint.teachers
        return teachers is not None and (choices.offload_teachers or choices.teacher_budget < teachers.resident)

    def kv_cache(self, sequences: int | None = None) -> float:
        """For so many of the longest samples, by default as many as the engine would decode together."""
        length = -(-self.footprint.longest // PAGE) * PAGE
        tokens = (sequences or self._decoded_together()) * length + PAGE
        return tokens * self.footprint.student.activations.kv_cache.per_token

    def warm_up_cache(self, choices: Choices) -> float:
        """A teacher that samples takes the sampler's place, and what more it needs from the KV cache."""
        extra = self._warm_up_weights(choices) - self.has_sampler * self._sampler_copies() * self._sampler_weights()
        return max(self.kv_cache(1), choices.kv_cache - max(0, extra))

    def teacher_states(self, tokens: int) -> float:
        teachers = self.footprint.teachers
        return tokens * teachers.per_sample * teachers.width * self.dtype.itemsize if teachers else 0

    def phases(self, choices: Choices) -> dict[str, Uses]:
        """On the device."""
        student, teachers = self.footprint.student, self.footprint.teachers
        shard = 4 * student.whole.trained / self.ranks
        moments = 0 if choices.offload_optimizer else 2 * shard
        phases = {}
        if teachers and teachers.sample_themselves:
            phases["warm-up"] = self._rollout(self._warm_up_weights(choices), self.warm_up_cache(choices))
        if self.shares_with_server:  # it takes its whole cache, however few the requests
            server = {"KV cache": choices.kv_cache, "server's workspace": _SERVER_WORKSPACE * self.on_gpu}
            phases["rollout"] = self._rollout(self.server_weights, choices.kv_cache) | server
        elif self.has_sampler:
            phases["rollout"] = self._rollout(self._sampler_copies() * self._sampler_weights(), choices.kv_cache)
        if teachers:
            phases["scoring"] = self._scoring(choices, teachers)
        phases["training"] = max(self._training(choices), key=lambda uses: sum(uses.values()))
        phases["update"] = {"gradients": shard, "optimizer state": 2 * shard}
        always = {"master weights": 4 * student.whole.total / self.ranks, "optimizer state": moments}
        if teachers and not choices.offload_teachers:
            always[self._frozen] = min(teachers.resident, max(choices.teacher_budget, teachers.head))
        if self.shares_with_server and self.on_gpu:
            always["sleeping server"] = _SERVER_ASLEEP
        elif self.shares_with_server:  # on a CPU it cannot sleep
            always |= {"sampler's weights": self.server_weights, "KV cache": choices.kv_cache}
        if not self.on_gpu:
            always |= self._host_at_all_times(choices)
            always["loss workspace"] = self._loss_workspace(
                self._micro_batch_tokens(choices)
            )  # a CPU keeps it between calls
        return {name: always | uses for name, uses in phases.items()}

    def host(self, choices: Choices) -> Uses:
        """For one of the ranks on a machine."""
        student, teachers = self.footprint.student, self.footprint.teachers
        if not self.on_gpu:
            return {"the plan's peak": max(sum(uses.values()) for uses in self.phases(choices).values())}
        loading = max(student.largest_part, 2 * teachers.largest_part if teachers else 0)
        largest = 4 * student.largest_tensor
        saving = max(3 * (FILE_BYTES + largest / self.ranks), SHARD_BYTES + largest)
        moments = 8 * student.whole.trained / self.ranks if choices.offload_optimizer else 0
        return self._host_at_all_times(choices) | {"optimizer state": moments, "files in transit": max(loading, saving)}

    def disk(self, choices: Choices, checkpoints: int) -> Uses:
        """For all ranks."""
        config, whole = self.config, self.footprint.student.whole
        dense = whole.total * (getattr(torch, config.save_dtype) if config.save_dtype else self.dtype).itemsize
        packed = self._sampler_weights() if config.qat else 0
        logged_steps = min(config.checkpoint_every, config.steps) if hasattr(config, "prompts") else 0
        spilled = max(0, self.teacher_states(self.rollout_tokens) - choices.teacher_cache)
        return {
            "checkpoints": checkpoints * 12 * whole.trained,
            "the saved model": dense + packed,
            "weights for the servers": self._served_copies() * (packed or dense),
            "teachers' hidden states": self.ranks * spilled,
            # The logs since the last checkpoint, and the sample store.
            "token logs": self.ranks * self._token_bytes() * (logged_steps * self.step_tokens + self.rollout_tokens),
        }

    def _served_copies(self) -> int:
        """On the disk: a model to start servers on, and two updates unless those surely travel by IPC or NCCL."""
        config: Any = self.config
        if getattr(config, "engine", "local") == "local":
            return 0
        return 1 if self.on_gpu and (config.shares_gpus or config.weight_transfer == "nccl") else 3

    @property
    def _distills(self) -> bool:
        """Whether the loss takes the teachers' hidden states and heads, and not a reference's log-probabilities."""
        return self.footprint.teachers is not None and not self.footprint.teachers.is_reference

    @property
    def _frozen(self) -> str:
        return "teachers" if self._distills else "reference"

    def _host_at_all_times(self, choices: Choices) -> Uses:
        # A token is a Python integer and a float in its rollout, and its fields are in the log, a sample and the store.
        token = 60 + 3 * self._token_bytes()
        return {
            "Python and its libraries": self.python_bytes(self.device),
            "server's processes": self.shares_with_server * (_SERVER_HOST if self.on_gpu else GIB),
            "samples": token * self.rollout_tokens,
            "teachers' hidden states": min(self.teacher_states(self.rollout_tokens), choices.teacher_cache),
        }

    def _token_bytes(self) -> int:
        """In a log, with its support and its routing."""
        routes = self.footprint.student.routes * getattr(self.config, "replay_routing", False)
        return 20 + 4 * (getattr(self.config, "support_width", None) or 0) + 2 * routes

    def _decoded_together(self) -> int:
        samples = math.ceil(self.config.batch_size * self.steps_per_rollout / self.ranks)
        return min(samples, (GPU_DEFAULTS if self.on_gpu else CPU_DEFAULTS)[0])

    def _sampler_weights(self) -> float:
        whole = self.footprint.student.whole
        return (whole.total - whole.quantized) * self.dtype.itemsize + whole.quantized * _MXFP4_BYTES

    def _forward_pass(self, tokens: int) -> float:
        return _FORWARD_TENSORS * self.footprint.student.activations.one_tensor.at(tokens, self.footprint.longest)

    def _sampler_copies(self) -> int:
        """A student that is whole and in fp32 samples itself. On a CPU, the engine rearranges a copy for matmuls."""
        has_copy = self.sharded or self.config.qat or self.dtype != torch.float32
        return has_copy + (not self.on_gpu and self.dtype == torch.float32)

    def _warm_up_weights(self, choices: Choices) -> float:
        teachers = self.footprint.teachers
        return teachers.largest if teachers and self.offloads_teachers(choices) else 0

    def _rollout(self, weights: float, cache: float) -> Uses:
        student, longest = self.footprint.student, self.footprint.longest
        sequences = self._decoded_together()
        prefill = min((GPU_DEFAULTS if self.on_gpu else CPU_DEFAULTS)[1], sequences * longest)
        graphs = self.on_gpu * 8 * sequences * (student.vocab_size * self.dtype.itemsize + self._forward_pass(1))
        # A chunk of a long prompt attends through a mask, to keys and values that are gathered for it.
        attention = longest * (11 * min(prefill, longest) + 3 * student.width * self.dtype.itemsize)
        # A pool that could reach a quarter of its budget is allocated whole; a CPU backs only the pages in use.
        is_whole = self.on_gpu and 4 * self.kv_cache() > cache
        logits = 16 * sequences * student.vocab_size
        return {
            "sampler's weights": weights,
            "KV cache": cache if is_whole else min(cache, self.kv_cache()),
            "activations": self._forward_pass(prefill + sequences) + attention + graphs + logits,
        }

    def _scoring(self, choices: Choices, teachers: TeachersFootprint) -> Uses:
        tokens = self._micro_batch_tokens(choices, self.rollout_tokens)
        activations = _FORWARD_TENSORS * teachers.activations.one_tensor.at(tokens, self.footprint.longest)
        if self.offloads_teachers(choices):
            # A micro-batch that waits for the next layer holds its embeddings and the last layer's output.
            activations += 2 * min(choices.wave_tokens, self.rollout_tokens) * teachers.width * self.dtype.itemsize
        weights = min(choices.teacher_budget, teachers.resident)
        if choices.offload_teachers:
            # One layer runs and one is gathered. Of those that load ahead, each rank holds its share.
            weights = min(weights, 2 * teachers.layer + (PARTS_AHEAD * teachers.layer + teachers.head) / self.ranks)
        if weights < teachers.resident:
            weights = max(weights, teachers.largest_part - activations)
        return {self._frozen: weights, "activations": activations}

    def _micro_batch_tokens(self, choices: Choices, of: int | None = None) -> int:
        return max(self.footprint.longest, min(choices.micro_batch_tokens, of or self.step_tokens))

    def _training(self, choices: Choices) -> list[Uses]:
        """At each of the moments at which a micro-batch may peak."""
        student, teachers, size = self.footprint.student, self.footprint.teachers, self.dtype.itemsize
        whole, layer, root, head = student.whole, student.layer, student.root, student.head
        tokens, casts = self._micro_batch_tokens(choices), not self.sharded and size < 4
        all_layers, inputs, one_layer, one_tensor, _ = (
            growth.at(tokens, self.footprint.longest) * (_AUTOCAST_GROWTH if casts else 1)
            for growth in student.activations
        )
        in_a_layer = one_layer + _BACKWARD_TENSORS * one_tensor
        if choices.gradient_checkpointing:
            kept, rounded = inputs * (2 / _AUTOCAST_GROWTH if casts else 1), layer.quantized * size
        else:
            kept, rounded = all_layers - one_layer, layer.quantized * size if self.sharded else whole.quantized * 4
        gradients = 4 * whole.trained / self.ranks
        # The first micro-batch of a step makes the gradients; the later ones find them there.
        earlier = gradients if self.step_tokens > tokens or self.ranks > 1 else 0

        copies = rounded + (size * whole.total if casts else 0)
        in_backward = reducing = at_root = 0.0
        if self.sharded:
            copies += size * (root.total + 2 * layer.total)  # one layer runs while the next is gathered
            # Gradients are reduced from an fp32 buffer, which lives until the next layer's is made.
            in_backward, reducing = (size + 4) * layer.trained, (size + 8) * layer.trained
            at_root = 4 * layer.trained + (size + 4 + 4 / self.ranks) * root.trained

        held, turns = {}, bool(teachers and choices.offload_teachers and choices.teacher_heads < teachers.heads)
        if self._distills:
            held["teachers' hidden states, in use"] = 2 * self.teacher_states(tokens)
        if teachers and choices.offload_teachers:
            held[self._frozen] = choices.teacher_heads * teachers.head + turns * (teachers.loading_head - teachers.head)
        # Heads that take turns in a micro-batch each give gradients, which are added to the first one's.
        loss = self._loss_workspace(tokens) * self.on_gpu + (1 + turns) * 4 * (head.trained + tokens * student.width)
        head_gradient = (size if self.sharded else 4) * head.trained
        at_loss = kept + (6 * tokens * student.width * size if choices.gradient_checkpointing else one_layer)
        moments = [
            (earlier, at_loss, copies, loss),
            (earlier, kept + in_a_layer, copies + in_backward, head_gradient),  # in the last layer's backward pass
            (earlier, kept, copies + reducing, head_gradient),  # just after it
            (gradients, in_a_layer, copies + in_backward, head_gradient),  # in the first layer's
            (gradients, 0, at_root, 0),
        ]
        if not self.on_gpu:  # malloc keeps the activations' gaps that no gradient fits, and the embedding's comes last
            moments.append((gradients, in_a_layer + min(kept, gradients), copies, 2 * head_gradient))
        uses = "gradients", "activations", "copies of weights", "loss"
        return [held | dict(zip(uses, sizes, strict=True)) for sizes in moments]

    def _loss_workspace(self, tokens: int) -> float:
        student = self.footprint.student
        buffers = [torch.float32] * (2 if self._distills else 1) + [self.dtype] * self.on_gpu
        budget = CUDA_BUDGET if self.on_gpu else default_budget(self.device)
        chunk = min(tokens, chunk_height(budget, student.vocab_size, student.width, buffers, self.device))
        return chunk * padded(student.vocab_size) * sum(dtype.itemsize for dtype in buffers)
