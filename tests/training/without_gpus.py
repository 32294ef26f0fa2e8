"""Stands in for CUDA IPC and NCCL on a CPU, below the code of ours and of the servers that uses them."""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch


def share_through_files(folder, gpu="GPU-0"):
    """In the trainer: a handle is the name of a file with the buffer's bytes."""
    from posttrain.rollout.servers import transfer
    from posttrain.training import serving

    def ipc_handles(tensors):
        assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
        buffer = torch.empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".ipc", delete=False) as file:
            buffer.numpy().tofile(file)
        storage = 7, file.name.encode(), len(buffer), 0, False, b"", 0, b"", False
        views = ((tensor.size(), tensor.stride(), tensor.storage_offset()) for tensor in tensors)
        kinds = ((torch.storage.TypedStorage, tensor.dtype) for tensor in tensors)
        return gpu, [(torch.Tensor, *view, *kind, *storage) for view, kind in zip(views, kinds, strict=True)]

    transfer.ipc_handles, serving.can_share = ipc_handles, lambda device: True


def open_shared_files():
    """In a server: torch's own `rebuild_cuda_tensor` then gives such a tensor."""

    def new_shared(device, handle, *_):
        assert device == 0, "the handle still has the trainer's index of the GPU"
        return torch.frombuffer(bytearray(Path(handle.decode()).read_bytes()), dtype=torch.uint8).untyped_storage()

    torch.storage.TypedStorage._new_shared_cuda = staticmethod(new_shared)
    torch.storage.TypedStorage._release_ipc_counter = torch.cuda._lazy_init = MagicMock()
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid="GPU-0")


class StoreCommunicator:
    """vLLM's own rendezvous makes the group, and its store carries the bytes."""

    disabled, device = False, torch.device("cpu")

    def __init__(self, group, device):
        self.group = group

    def broadcast(self, tensor, src):
        sent = self.group.broadcast_obj(tensor.clone() if self.group.rank == src else None, src)
        assert sent.shape == tensor.shape
        tensor.copy_(sent)

    def destroy(self):
        self.group = None


def broadcast_through_a_store():
    """On both sides of vLLM's NCCL engine."""
    sys.modules["torchvision._meta_registrations"] = MagicMock()
    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.weight_transfer import packed_tensor

    pynccl.PyNcclCommunicator = StoreCommunicator
    packed_tensor._get_streams = lambda device, count: [MagicMock() for _ in range(count)]
    torch.Event = torch.cuda.stream = torch.Tensor.record_stream = MagicMock()
    for name in ("current_stream", "current_device_index", "device_index", "synchronize", "empty_cache"):
        setattr(torch.accelerator, name, MagicMock())
