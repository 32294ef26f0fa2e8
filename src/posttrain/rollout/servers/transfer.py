"""Sends tensors through vLLM's and SGLang's own interfaces: by CUDA IPC on a shared GPU, and by NCCL to other GPUs.

They travel a bucket at a time, so neither side holds a second copy of the model.
"""

import base64
import os
import pickle  # only to write, since both servers take IPC handles in no other form
import socket
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from posttrain.internals import set_allocator_settings
from posttrain.memory import return_cached_memory
from posttrain.rollout.servers.http import ServerError
from posttrain.rollout.servers.launch import free_port
from posttrain.rollout.servers.reloading import Receiver, ReloadingEngine
from posttrain.rollout.servers.vllm import VLLMEngine

Bucket = dict[str, Tensor]

BUCKET_BYTES = 512 << 20
_MOST_TENSORS = 512  # in a bucket; torch has CUDA events for 1,000 shared tensors, and then waits for the device
_ALIGNMENT = 256
_CHUNK_BYTES = 128 << 20  # of vLLM's broadcasts, of which each side holds two
_DEVICE_ARGUMENT = 6  # of rebuild_cuda_tensor
_EXPANDABLE = "expandable_segments:True"


def buckets(tensors: Iterable[tuple[str, Tensor]], device: torch.device) -> Iterator[Bucket]:
    """Copies, as views of one buffer on the device. A tensor that is larger than a bucket gets one of its own.

    No buffer is filled twice: a server may keep one half of a fused weight until the other arrives.
    """
    bucket: Bucket = {}
    rest = torch.empty(0)
    for name, tensor in tensors:
        if bucket and (tensor.nbytes > len(rest) or len(bucket) == _MOST_TENSORS):
            yield bucket
            bucket = {}
        if not bucket:
            with _shareable_allocations():
                rest = torch.empty(max(BUCKET_BYTES, tensor.nbytes), dtype=torch.uint8, device=device)
        # As bytes, since CUDA cannot copy every dtype. A single value counts as contiguous with any stride.
        copy = rest[: tensor.nbytes]
        copy.copy_(tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8))
        bucket[name] = copy.view(tensor.dtype).view(tensor.shape)
        rest = rest[-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT :]
        del tensor  # before the next one is gathered
    if bucket:
        yield bucket


def release_buckets(device: torch.device) -> None:
    """Torch keeps a shared buffer until the other process has let go of it, and then until it is asked."""
    if device.type == "cuda":
        torch.cuda.ipc_collect()
    return_cached_memory(device)


def start_sharing(engine: ReloadingEngine, url: str) -> None:
    if isinstance(engine, VLLMEngine):
        engine.post("/init_weight_transfer_engine", {url: {"init_info": {"packed": False}}}).result()


def shared(engine: ReloadingEngine, bucket: Bucket) -> Any:
    """JSON by which the server's worker on this bucket's GPU can open it."""
    gpu, handles = ipc_handles(list(bucket.values()))
    if isinstance(engine, VLLMEngine):
        return _described(bucket, "dtype_names") | {"ipc_handles_pickled": _pickled([{gpu: one} for one in handles])}
    return _pickled([(name, _SGLangTensor(gpu, handle)) for name, handle in zip(bucket, handles, strict=True)])


def load_shared(engine: ReloadingEngine, url: str, by_worker: Sequence[Any]) -> None:
    """Within `engine.receiving`, with what `shared` gave on each of the server's GPUs."""
    if isinstance(engine, VLLMEngine):
        engine.post("/update_weights", {url: {"update_info": by_worker}}).result()
    else:
        body = {"serialized_named_tensors": by_worker, "flush_cache": False}
        engine.post("/update_weights_from_tensor", {url: body}).result()


def ipc_handles(tensors: Sequence[Tensor]) -> tuple[str, list[tuple[Any, ...]]]:
    """Their GPU's UUID, and the arguments of `rebuild_cuda_tensor` for each."""
    device = tensors[0].device
    torch.cuda.synchronize(device)  # the server reads outside this process's streams
    return str(torch.cuda.get_device_properties(device).uuid), [reduce_tensor(tensor)[1] for tensor in tensors]


class Broadcaster:
    """Sends weights from `device` to servers on other GPUs. The servers' own package must be installed here too."""

    def __init__(self, engine: ReloadingEngine, device: torch.device) -> None:
        self._engine, self._device = engine, device
        self._group: _VLLMGroup | _SGLangGroup | None = None
        self._members: list[Receiver] = []  # as they will be if they keep running

    def send(self, tensors: Iterable[tuple[str, Tensor]], version: int) -> None:
        """All of the model's tensors, named as in its checkpoint. Requests under way resume with them."""
        receivers = self._engine.receivers()
        urls = [receiver.url for receiver in receivers]
        # Before the update begins, so that servers which cannot join stay as they were.
        group = self._group if self._group and receivers == self._members else self._join(receivers)
        try:
            with self._engine.receiving(version, urls):
                for bucket in buckets(tensors, self._device):
                    if self._device.type == "cuda":
                        torch.cuda.synchronize(self._device)
                    bodies = dict.fromkeys(urls, group.announcement(bucket))
                    self._together(self._engine.post(group.update_route, bodies), group.broadcast, bucket)
        except BaseException:
            self.close()  # a broadcast may still be waiting for a server that has gone
            raise

    def close(self) -> None:
        if group := self._group:
            self._group = None
            route, body = group.leaving
            # NCCL's members may wait for each other as they leave.
            calls = [self._engine.post(route, {member.url: body}) for member in self._members]
            group.close()
            wait(calls, timeout=5)

    def _join(self, receivers: Sequence[Receiver]) -> "_VLLMGroup | _SGLangGroup":
        self.close()
        kind = _VLLMGroup if isinstance(self._engine, VLLMEngine) else _SGLangGroup
        size = 1 + sum(receiver.workers for receiver in receivers)
        group = kind(_own_address([receiver.url for receiver in receivers]), size, self._device)
        bodies, rank = {}, 1
        for receiver in receivers:
            bodies[receiver.url] = group.invitation(rank)
            rank += receiver.workers
        self._together(self._engine.post(group.join_route, bodies), group.open)
        self._group, self._members = group, [receiver._replace(is_new=False) for receiver in receivers]
        return group

    def _together(self, calls: Future[Any], collective: Callable[..., None], *arguments: Any) -> None:
        """The collective would wait for ever for a server that has refused its call, so it gets a thread."""
        done: Future[Any] = Future()

        def run() -> None:
            try:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                collective(*arguments)
                done.set_result(None)
            except Exception as error:
                done.set_exception(ServerError(f"NCCL failed; --weight-transfer disk does without it: {error}"))

        threading.Thread(target=run, name="weight-broadcast", daemon=True).start()
        for future in wait([calls, done], return_when=FIRST_EXCEPTION).done:
            future.result()


class _VLLMGroup:
    join_route, update_route = "/init_weight_transfer_engine", "/update_weights"

    def __init__(self, host: str, size: int, device: torch.device) -> None:
        self.leaving: tuple[str, Any] = "/shutdown_weight_transfer_engine", {}
        self._common = import_module("vllm.distributed.weight_transfer.nccl_common")
        self._packed = import_module("vllm.distributed.weight_transfer.packed_tensor")
        self._meeting = {"master_address": host, "master_port": free_port(host), "world_size": size}

    def invitation(self, rank: int) -> Any:
        packing = {"packed": True, "packed_buffer_size_bytes": _CHUNK_BYTES}
        return {"init_info": self._meeting | packing | {"rank_offset": rank}}

    def open(self) -> None:
        self._communicator = self._common.trainer_init(self._meeting)

    def announcement(self, bucket: Bucket) -> Any:
        return {"update_info": _described(bucket, "dtype_names")}

    def broadcast(self, bucket: Bucket) -> None:
        send = self._packed.packed_nccl_broadcast_producer
        send(iter(bucket.items()), self._communicator, 0, lambda item: item[1], buffer_size_bytes=_CHUNK_BYTES)

    def close(self) -> None:
        self._communicator.destroy()


class _SGLangGroup:
    join_route, update_route = "/init_weights_update_group", "/update_weights_from_distributed"

    def __init__(self, host: str, size: int, device: torch.device) -> None:
        self._name, self._size, self._device = f"posttrain-{uuid.uuid4().hex}", size, device
        self.leaving: tuple[str, Any] = "/destroy_weights_update_group", {"group_name": self._name}
        self._make = import_module("sglang.srt.utils").init_custom_process_group
        self._backend = "nccl" if device.type == "cuda" else "gloo"
        # Given an address, torch would listen on all interfaces, and under torchrun on none.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(host, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach())

    def invitation(self, rank: int) -> Any:
        meeting = {"master_address": self._store.host, "master_port": self._store.port, "world_size": self._size}
        return meeting | {"rank_offset": rank, "group_name": self._name, "backend": self._backend}

    def open(self) -> None:
        store = dist.PrefixStore(self._name, self._store)
        self._group = self._make(self._backend, store=store, world_size=self._size, rank=0, group_name=self._name)

    def announcement(self, bucket: Bucket) -> Any:
        return _described(bucket, "dtypes") | {"group_name": self._name, "flush_cache": False}

    def broadcast(self, bucket: Bucket) -> None:
        for work in [dist.broadcast(tensor, 0, self._group, async_op=True) for tensor in bucket.values()]:
            work.wait()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def close(self) -> None:
        self._group.abort()
        dist.destroy_process_group(self._group)


class _SGLangTensor:
    """Unpickles as the shared tensor. SGLang finds the GPU by its UUID, since its own indices differ."""

    def __init__(self, gpu: str, handle: tuple[Any, ...]) -> None:
        self._arguments = (*handle[:_DEVICE_ARGUMENT], gpu, *handle[_DEVICE_ARGUMENT + 1 :])

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_cuda_tensor, self._arguments


def _described(bucket: Bucket, dtypes_key: str) -> dict[str, Any]:
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()]
    return {"names": list(bucket), dtypes_key: dtypes, "shapes": [list(tensor.shape) for tensor in bucket.values()]}


def _pickled(value: object) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


@contextmanager
def _shareable_allocations() -> Iterator[None]:
    """To open an expandable segment a server would need the right to trace this process, which containers deny."""
    settings = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if _EXPANDABLE not in settings:
        yield
        return
    set_allocator_settings(settings.replace(_EXPANDABLE, "expandable_segments:False"))
    try:
        yield
    finally:
        set_allocator_settings(settings)


def _own_address(urls: Sequence[str]) -> str:
    """The one by which these servers are reached from here: a loopback address only if they all are on one."""
    addresses = []
    for url in map(urlsplit, urls):
        found = socket.getaddrinfo(url.hostname, url.port or url.scheme, type=socket.SOCK_DGRAM)
        family, kind, _, _, server = min(found)  # IPv4 first, since vLLM's store listens on nothing else
        with socket.socket(family, kind) as route:
            route.connect(server)  # it sends nothing
            addresses.append(route.getsockname()[0])
    return min(addresses, key=lambda address: address.startswith(("127.", "::1")))
