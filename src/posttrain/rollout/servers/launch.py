"""Starts vLLM or SGLang on this machine, for this process alone, and stops it."""

import http.client
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from posttrain.rollout.servers import supervisor, vllm_guard
from posttrain.rollout.servers.http import ServerError

Transfer = Literal["ipc", "nccl", "disk"]

_LOOPBACK = "127.0.0.1"
_START_TIMEOUT = 3600.0  # seconds; a large model may be read from a slow disk, and is then compiled
_PORT_ATTEMPTS = 3
_SEQUENCES = 256  # as many as an engine has in flight
_SGLANG_MARGIN = 8  # tokens at the end of its context that no input may take
# A server would take torchrun's variables for those of its own workers. Sleeping rules out expandable segments.
_NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|PET_.*"
    r"|TORCH_NCCL_ASYNC_ERROR_HANDLING|OMP_NUM_THREADS|PYTORCH_(CUDA_)?ALLOC_CONF|POSTTRAIN_API_KEY"
)
_RESERVED_FLAGS = re.compile(
    r"--(host|port|uds|(admin-)?api-key|model|model-path|weight-transfer-config.*)"
    r"|--?(tp|dp|pp)(-size)?|--(tensor|data|pipeline)-parallel-size"
)
_ERROR_LINE = re.compile(r"(\b[\w.]*(Error|Exception)|\berror|\bValue error)[:,] .*")
_ONLY_A_CONSEQUENCE = re.compile(r"See root cause|See stack trace|EngineDeadError|initialization failed due to")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    kind: Literal["vllm", "sglang"]
    model: Path
    dtype: str
    context: int  # tokens in a prompt and its completion
    tensor_parallel: int = 1
    transfer: Transfer = "disk"  # with IPC it shares its GPUs, and so can sleep
    kv_cache_bytes: int | None = None  # on each GPU; by default what is left of it
    memory_share: float | None = None  # of the free memory, for the weights and the cache together
    keep_support: bool = False
    keep_routing: bool = False
    arguments: Sequence[str] = ()  # they come last, and so overrule the others

    def __post_init__(self) -> None:
        for flag in (argument.partition("=")[0].replace("_", "-") for argument in self.arguments):
            if _RESERVED_FLAGS.fullmatch(flag):
                raise ValueError(
                    f"server_args cannot have {flag}: the run chooses the servers' model, address, key and weight "
                    "transfer, and server_tensor_parallel their GPUs. To choose these, start them and give --server"
                )


def find_program(kind: str) -> str:
    """This environment's, or else the PATH's: the servers pin their own torch, so they may be installed apart."""
    if program := shutil.which(kind, path=sysconfig.get_path("scripts")) or shutil.which(kind):
        return program
    raise ValueError(f"there is no command {kind}: install it (pip install {kind}), or give running servers' URLs")


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        return listener.getsockname()[1]


class ServerProcess:
    """Making one begins its start. It listens on the loopback address, and answers only calls with `key`.

    `gpus` are as in CUDA_VISIBLE_DEVICES.
    """

    def __init__(self, settings: ServerSettings, gpus: Sequence[str], log: Path, key: str | None = None) -> None:
        self.key, self._kind, self._log = key or secrets.token_hex(), settings.kind, log
        program = find_program(settings.kind)
        self._private = tempfile.TemporaryDirectory(prefix="posttrain-server-")
        describe = _vllm_command if settings.kind == "vllm" else _sglang_command
        arguments, variables = describe(settings, self.key, Path(self._private.name))
        self._command = [program, "serve", *map(str, arguments), *settings.arguments]
        self._environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
        self._environment |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        if settings.transfer != "nccl":  # or its workers must reach the trainer as that one's NCCL is set up
            self._environment["NCCL_SOCKET_IFNAME"] = self._environment["GLOO_SOCKET_IFNAME"]
        self._environment |= variables
        self._spawn()

    def wait_until_ready(self) -> None:
        """Raises ServerError with the cause that the log gives."""
        deadline, attempts = time.monotonic() + _START_TIMEOUT, 1
        while not self._is_healthy():
            if failure := self.failure():
                # Another process may take a port between our choice and the server's use of it.
                if attempts == _PORT_ATTEMPTS or "address already in use" not in failure.lower():
                    raise ServerError(failure)
                attempts += 1
                self._spawn()
            if time.monotonic() > deadline:
                raise ServerError(f"{self._kind} was not ready after {_START_TIMEOUT:.0f} s; its log is {self._log}")
            time.sleep(0.1)

    def failure(self) -> str | None:
        """Why it has ended, if it has."""
        if self._supervisor.poll() is None:
            return None
        cause = _cause(self._log.read_text(encoding="utf-8", errors="replace"))
        return f"{self._kind} has ended: {cause} (its log is {self._log})"

    def terminate(self) -> None:
        """Without waiting, so a signal handler may call it."""
        self._supervisor.terminate()

    def close(self) -> None:
        self.terminate()
        try:
            self._supervisor.wait(2 * supervisor.GRACE)
        except subprocess.TimeoutExpired:
            os.killpg(self._supervisor.pid, signal.SIGKILL)
            self._supervisor.wait()
        self._private.cleanup()

    def _spawn(self) -> None:
        self._port = free_port(_LOOPBACK)
        self.url = f"http://{_LOOPBACK}:{self._port}"
        command = [*self._command, "--host", _LOOPBACK, "--port", str(self._port)]
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("w", encoding="utf-8") as log:
            print(shlex.join(command), file=log, flush=True)
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, str(os.getpid()), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=self._environment,
                start_new_session=True,  # so a signal to the trainer's group leaves it time to stop in order
            )

    def _is_healthy(self) -> bool:
        connection = http.client.HTTPConnection(_LOOPBACK, self._port, timeout=5)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/health", headers={"Authorization": f"Bearer {self.key}"})
            return connection.getresponse().status == 200
        return False


def _vllm_command(settings: ServerSettings, key: str, private: Path) -> tuple[list[object], Mapping[str, str]]:
    shutil.copy(vllm_guard.__file__, private / "posttrain_guard.py")
    arguments: list[object] = [settings.model, "--dtype", settings.dtype, "--max-model-len", settings.context]
    arguments += ["--tensor-parallel-size", settings.tensor_parallel, "--max-num-seqs", _SEQUENCES]
    # Mistral's folders also hold a model with other names, which vLLM would prefer.
    arguments += ["--config-format", "hf", "--load-format", "safetensors", "--generation-config", "vllm"]
    arguments += ["--language-model-only", "--logprobs-mode", "processed_logprobs", "--enable-scale-out"]
    arguments += ["--middleware", "posttrain_guard.RequireKey", "--disable-uvicorn-access-log"]
    arguments += ["--return-sampling-mask"] * settings.keep_support
    arguments += ["--enable-return-routed-experts"] * settings.keep_routing
    if settings.kv_cache_bytes:  # the share then sizes nothing, but vLLM starts only if that much of the GPU is free
        arguments += ["--kv-cache-memory-bytes", settings.kv_cache_bytes, "--gpu-memory-utilization", 0.01]
    elif settings.memory_share:
        arguments += ["--gpu-memory-utilization", settings.memory_share]
    if settings.transfer != "disk":
        arguments += ["--weight-transfer-config", json.dumps({"backend": settings.transfer})]
    variables = {
        "VLLM_API_KEY": key,
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_USE_RUST_FRONTEND": "0",  # which would take no middleware
        "VLLM_HOST_IP": _LOOPBACK,
        "VLLM_NO_USAGE_STATS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(private), os.environ.get("PYTHONPATH")])),
    }
    if settings.transfer == "ipc":
        arguments.append("--enable-sleep-mode")
        variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # it takes IPC handles only as pickles
    return arguments, variables


def _sglang_command(settings: ServerSettings, key: str, private: Path) -> tuple[list[object], Mapping[str, str]]:
    # In a file, since every user of the machine can read a command line.
    (keys := private / "keys.yaml").write_text(json.dumps({"api-key": key, "admin-api-key": key}))
    arguments: list[object] = ["--model-path", settings.model, "--dtype", settings.dtype, "--config", keys]
    arguments += ["--context-length", settings.context + _SGLANG_MARGIN, "--tp-size", settings.tensor_parallel]
    arguments += ["--max-running-requests", _SEQUENCES, "--incremental-streaming-output", "--log-level-http", "warning"]
    arguments += ["--enable-return-routed-experts"] * settings.keep_routing
    arguments += ["--enable-memory-saver"] * (settings.transfer == "ipc")
    if settings.memory_share:
        arguments += ["--mem-fraction-static", f"{settings.memory_share:.4f}"]
    # The margin may lie beyond the model's context, and no request reaches into it.
    return arguments, {"SGLANG_HOST_IP": _LOOPBACK, "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}


def _cause(log: str) -> str:
    """Each of a server's processes reports the failure of the one below it, so the last error is seldom the cause."""
    lines = [line for line in log.splitlines()[1:] if line.strip()]
    matches = (_ERROR_LINE.search(line) for line in lines if "WARNING" not in line)
    errors = dict.fromkeys(match[0][:500] for match in matches if match and not _ONLY_A_CONSEQUENCE.search(match[0]))
    return "; ".join(list(errors)[-3:] or [line[:500] for line in lines[-2:]])
