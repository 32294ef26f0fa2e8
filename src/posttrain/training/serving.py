"""The servers that sample for a run: it starts them or finds them running, and gives them each step's weights."""

import os
import secrets
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch

from posttrain.export.weights import SourceWeights
from posttrain.memory import free_bytes, return_cached_memory
from posttrain.rollout.servers import SGLangEngine, VLLMEngine, transfer
from posttrain.rollout.servers.launch import ServerProcess, ServerSettings, Transfer, find_program
from posttrain.rollout.servers.replicas import Abilities
from posttrain.training.checkpoints import export
from posttrain.training.config import SamplingConfig
from posttrain.training.metrics import say
from posttrain.training.run import Run
from posttrain.training.run_folder import publishing
from posttrain.training.served_model import Form, ServedModel

_ROOM_FOR_A_JUDGE = 8192  # tokens for its instructions and verdict, beside the two replies that it reads
_SEPARATE_SHARE = 0.85  # of a GPU that is the server's alone; weights arrive in the rest


class Servers:
    """All ranks make one, and call `sampling` together. Nothing starts before that, and the run's end stops all.

    `kept` are the engine's `keep_support` and `keep_routing`. An `engine` of the user's own needs `update_weights`.

    Attributes:
        shares_gpus: the servers are on the ranks' GPUs, and so can sample only inside `sampling`.
        ranks: the first so many get an engine. Each samples on the server of its own GPU, or else one on them all.
    """

    def __init__(self, run: Run, kept: Mapping[str, Any], engine: Any = None) -> None:
        self._run, self._world, self._config = run, run.world, cast(SamplingConfig, run.config)
        self._kept, self._engine, self._model = kept, engine, ServedModel(run)
        self._launches = engine is None and self._config.starts_servers
        self.shares_gpus = self._launches and self._config.shares_gpus
        self.ranks = run.world.size if self.shares_gpus else 1
        # Of the ranks that sample on one server, the first starts it and gives it the weights.
        self._group_size = self._config.server_tensor_parallel if self.shares_gpus else 1
        self._leads = run.world.rank < self.ranks and run.world.rank % self._group_size == 0
        self._transfer, self._form = "disk", self._model.start_form
        self._is_open, self._served_step = False, -1
        self._processes: list[ServerProcess] = []
        self._stack = run.exit_stack.enter_context(ExitStack())
        if self._launches:
            with run.world.barrier_after():
                find_program(self._config.engine)
                self._settings, self._gpus = self._server_settings(), self._server_gpus()

    @contextmanager
    def sampling(self) -> Iterator[Any]:
        """This rank's engine, or None, with the weights of `run.step`. Separate servers may sample on afterwards."""
        with self._explained():
            if not self._is_open:
                self._open()
            if self._transfer == "ipc" or self._served_step != self._run.step:  # sleeping drops the weights
                self._update()
        try:
            yield self._engine if self._world.rank < self.ranks else None
        except BaseException as error:  # it may have reached one rank, so none can wait for the others
            if isinstance(error, ConnectionError):
                self._raise_if_ended(error)
            with suppress(OSError, ValueError):
                self._sleep()  # a run that stops needs the room for its checkpoint
            raise
        if self._transfer == "ipc":
            self._world.barrier()  # another rank may still sample on this one's server
            with self._explained(), self._world.barrier_after():
                self._sleep()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Around steps that fail on all ranks or none."""
        try:
            yield
        except (OSError, ValueError) as error:
            self._run.stop.check()  # a cluster sends its SIGTERM to the servers too
            self._raise_if_ended(error)
            raise

    def _raise_if_ended(self, error: Exception) -> None:
        for failure in filter(None, (process.failure() for process in self._processes)):
            raise OSError(failure) from error

    def _sleep(self) -> None:
        if self._transfer == "ipc" and self._leads:
            self._engine.sleep()

    def _open(self) -> None:
        world, model = self._world, self._model
        if model.reason and world.max(not model.has_start()):
            self._save(model.start, model.start_form)
        is_given, urls, key = self._engine is not None, self._config.servers, os.environ.get("POSTTRAIN_API_KEY")
        if self._launches:
            urls, key = self._launch()
        with world.barrier_after():
            if world.rank < self.ranks and not is_given:
                self._connect(list(urls), key)
            elif world.is_main and hasattr(self._engine, "abilities"):
                self._form = model.form_of(self._engine.abilities())
        self._transfer, packed, dtype = world.gather([(self._transfer, *self._form)])[0]
        self._form = Form(packed, dtype)
        with world.barrier_after():
            if self._transfer == "nccl" and world.is_main:
                self._broadcaster = transfer.Broadcaster(self._engine, world.device)
                self._stack.callback(self._broadcaster.close)
            if self._transfer == "ipc" and self._leads:
                transfer.start_sharing(self._engine, self._processes[0].url)
                self._sleep()
        self._is_open = True

    def _launch(self) -> tuple[list[str], str]:
        """This rank's servers, and their key."""
        run, world, size = self._run, self._world, self._config.server_tensor_parallel
        settings, gpus, key = self._settings, self._gpus, secrets.token_hex()
        if self.shares_gpus:
            gpus = world.gather(gpus)[world.rank : world.rank + size]
            return_cached_memory(world.device)
            share = (run.memory.job.server_weights + run.memory.choices.kv_cache) / free_bytes(world.device)
            settings = replace(settings, memory_share=min(share, 0.95))
        if world.is_main:
            say(f"starting {settings.kind}; its logs are in {self._model.start.parent}")
        with world.barrier_after():
            for first in range(0, len(gpus), size) if self._leads else ():
                log = self._model.start.with_name(f"server-{(world.rank + first) // size}.log")
                self._processes.append(ServerProcess(settings, gpus[first : first + size], log, key))
                self._stack.callback(self._processes[-1].close)
            self._stack.callback(self._terminate)  # all at once, before each is waited for
            with run.stop.interrupting(self._terminate):
                for process in self._processes:
                    process.wait_until_ready()
        everyones = world.gather([([process.url for process in self._processes], key)])
        return everyones[world.rank - world.rank % self._group_size]

    def _terminate(self) -> None:
        for process in self._processes:
            process.terminate()

    def _server_settings(self) -> ServerSettings:
        config, plan, device = self._config, self._run.memory, self._world.device
        job = plan.job
        context, cache = 2 * job.footprint.longest + _ROOM_FOR_A_JUDGE, plan.choices.kv_cache
        if self.shares_gpus:  # a server does not start unless its cache holds its context, as it counts that
            context = min(context, int(cache / max(1, job.kv_cache(1)) * job.footprint.longest / 2))
        context = max(job.footprint.longest, min(context, self._run.policy.spec.context_length or context))
        way: Transfer = "disk"
        if self.shares_gpus and can_share(device):
            way = "ipc"
        elif not self.shares_gpus and self._wants_broadcasts():
            way = "nccl"
        return ServerSettings(
            kind="vllm" if config.engine == "vllm" else "sglang",
            model=self._model.folder(),
            dtype=self._form.dtype,
            context=context,
            tensor_parallel=config.server_tensor_parallel,
            transfer=way,
            kv_cache_bytes=int(cache) if self.shares_gpus else None,
            memory_share=_SEPARATE_SHARE,
            keep_support=bool(self._kept.get("keep_support")),
            keep_routing=bool(self._kept.get("keep_routing")),
            arguments=shlex.split(config.server_args),
        )

    def _server_gpus(self) -> list[str]:
        """This rank's own, or those beyond the ranks' on the first machine."""
        config, device = self._config, self._world.device
        local_ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", self._world.size)), visible_gpus(device)
        if self.shares_gpus:
            if local_ranks % config.server_tensor_parallel:
                raise ValueError(
                    f"server_tensor_parallel ({config.server_tensor_parallel}) must divide the number of ranks on a "
                    f"machine ({local_ranks}); torchrun starts a rank for each GPU"
                )
            return [gpus[device.index] if gpus else ""]
        taken = range(local_ranks) if local_ranks > 1 else [device.index or 0]
        spare = [gpu for index, gpu in enumerate(gpus) if index not in taken]
        if self._world.is_main and len(spare) < config.server_gpus:
            raise ValueError(f"server_gpus is {config.server_gpus}, and the ranks leave {len(spare)} GPUs free")
        return spare[: config.server_gpus]

    def _wants_broadcasts(self) -> bool:
        engine, wish = self._config.engine, self._config.weight_transfer
        if wish == "nccl" and not find_spec(engine):
            raise ValueError(f"weight_transfer nccl needs {engine} in the trainer's environment too")
        return wish == "nccl" if wish else self._world.device.type == "cuda" and find_spec(engine) is not None

    def _connect(self, urls: list[str], key: str | None) -> None:
        run, model = self._run, self._model
        forms, admitted = set[Form](), list[Abilities]()

        def admit(url: str, server: Abilities) -> None:
            if not self._launches and server not in admitted:
                model.admit(url, server)
                admitted.append(server)
            forms.add(model.form_of(server))
            if len(forms) > 1:
                raise ValueError(f"{url} has another dtype or quantization than the other servers; start all alike")

        kind = VLLMEngine if self._config.engine == "vllm" else SGLangEngine
        padding_ids = range(run.dataset.vocabulary.size, run.policy.spec.config.get_text_config().vocab_size)
        engine = kind(urls, api_key=key, model=run.policy.model, padding_ids=padding_ids, admit=admit, **self._kept)
        self._stack.callback(engine.close)
        try:
            servers = engine.all_abilities()
        except OSError as error:
            if model.reason and not self._launches:
                raise OSError(f"{error}; {model.advice}") from error
            raise
        (self._form,), self._engine = forms, engine
        self._transfer = self._settings.transfer if self._launches else self._transfer_to(servers)

    def _transfer_to(self, servers: Mapping[str, Abilities]) -> str:
        unable = [url for url, server in servers.items() if not server.takes_broadcasts]
        if self._wants_broadcasts() and not unable:
            return "nccl"
        if self._config.weight_transfer == "nccl":
            raise ValueError(
                f'{unable[0]} takes no weights by NCCL: vLLM needs --weight-transfer-config \'{{"backend": "nccl"}}\', '
                "and SGLang can have no data or pipeline parallelism"
            )
        if self._world.device.type == "cuda" and not self._config.weight_transfer:
            lack = f"{unable[0]} takes none by NCCL" if unable else f"NCCL needs {self._config.engine} installed here"
            self._run.warn(f"the weights go to the servers through the disk, since {lack}")
        return "disk"

    def _update(self) -> None:
        step, world = self._run.step, self._world
        if self._transfer == "ipc":
            self._share(self._model.weights(self._form))
        elif self._transfer == "nccl":
            with world.barrier_after(), self._model.weights(self._form).tensors() as tensors:
                if world.is_main:
                    self._broadcaster.send(tensors, step)
        else:
            self._send_folder(self._model.start.with_name(f"step-{step:06}"))
        if self.shares_gpus:
            self._engine.policy_version = step  # also on the ranks that did not send it
        self._served_step = step

    def _share(self, weights: SourceWeights) -> None:
        """Each rank gathers the tensors on its own GPU, where its server's worker reads them."""
        world = self._world
        return_cached_memory(world.device)
        world.barrier()  # a server wakes on all of its GPUs at once
        with weights.tensors() as tensors, ExitStack() as update:
            with world.barrier_after():
                if self._leads:
                    update.enter_context(self._engine.receiving(self._run.step, [self._processes[0].url]))
            for bucket in transfer.buckets(tensors, world.device):
                by_worker = [transfer.shared(self._engine, bucket)]
                if self._group_size > 1:
                    by_worker = world.gather(by_worker)[world.rank : world.rank + self._group_size]
                with world.barrier_after():
                    if self._leads:
                        transfer.load_shared(self._engine, self._processes[0].url, by_worker)
                bucket.clear()
            transfer.release_buckets(world.device)
            world.barrier()  # the KV caches come back into the room that this has left
            with world.barrier_after():
                update.close()

    def _send_folder(self, folder: Path) -> None:
        self._save(folder, self._form)
        with self._world.barrier_after():
            if self._leads:
                self._engine.update_weights(folder, self._run.step)
        for older in set(folder.parent.glob("step-*")) - {folder} if self._world.is_main else ():
            shutil.rmtree(older)

    def _save(self, folder: Path, form: Form) -> None:
        run, name = self._run, "model-mxfp4" if form.packed else "model"
        with publishing(folder, run.world) as new:
            export(name, new, run.policy, run.dataset, getattr(torch, form.dtype), run.world)


def can_share(device: torch.device) -> bool:
    """Whether a server on it can sleep, and open this process's tensors."""
    return device.type == "cuda"


def visible_gpus(device: torch.device) -> list[str]:
    """By their index here, as CUDA_VISIBLE_DEVICES must name them for another process."""
    count = torch.cuda.device_count() if device.type == "cuda" else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu.strip() for gpu in listed.split(",")][:count] if listed else list(map(str, range(count)))
