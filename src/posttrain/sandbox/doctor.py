"""Says which substrates work on this host, and how to install what the others lack."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from posttrain.sandbox.errors import IsolationUnavailable, SandboxError
from posttrain.sandbox.home import home_path, images_path, make_home
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.images.host import static_busybox
from posttrain.sandbox.spec import SUBSTRATES, WAIVE_VARIABLE, Command, Spec, waived_limits
from posttrain.sandbox.substrates import rootless
from posttrain.sandbox.substrates.container import ContainerSubstrate
from posttrain.sandbox.substrates.qemu.host import EMULATION_WARNING, PACKAGES, choose_accelerator, find_kernel, program

_CONTAINERS, _MACHINES = ("function", "container"), ("microvm", "vm")
_PRIVILEGED = "Inside Docker or Kubernetes, containers need a privileged one"
_NESTED_CGROUPS = (
    "cgroup v2 gives no limits below a cgroup that holds processes. Start this container with --cgroupns=host, or "
    "start it afresh and first run: mkdir /sys/fs/cgroup/main && "
    "xargs -n1 </sys/fs/cgroup/cgroup.procs >/sys/fs/cgroup/main/cgroup.procs"
)


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str  # what was found, or what to do about it
    substrates: tuple[str, ...]  # those that need it


def diagnose(home: Path | None = None) -> list[Finding]:
    """Looks for each part. Where none is missing, it starts a real container and tries KVM afresh."""
    home = home or home_path()
    findings: list[Finding] = []

    def check(name: str, substrates: tuple[str, ...], look: Callable[[], object]) -> None:
        try:
            findings.append(Finding(name, True, str(look()), substrates))
        except (SandboxError, OSError, ValueError) as error:
            findings.append(Finding(name, False, str(error), substrates))

    check("state folder", SUBSTRATES, lambda: make_home(home))
    check("image store", SUBSTRATES, lambda: ImageStore(images_path(home)).folder)
    check("busybox", SUBSTRATES, static_busybox)
    check("root or a user namespace", _CONTAINERS, partial(_as_edge, _rights))
    check("runc", _CONTAINERS, partial(_on_path, "runc", "runc"))
    if rootless.is_rootless():
        check("limits", _CONTAINERS, _limits)
    else:
        check("mkfs.ext4", ("container",), partial(_on_path, "mkfs.ext4", "e2fsprogs"))
        check("erofs", _CONTAINERS, partial(_filesystem, "erofs"))
    check("overlay", _CONTAINERS, partial(_filesystem, "overlay"))
    for name in PACKAGES:
        check(name, _MACHINES, partial(program, name))
    # A vm brings its own kernel, and needs this one only for the trial of KVM.
    emulated = os.environ.get("POSTTRAIN_SANDBOX_ACCELERATOR") == "tcg" or not os.access("/dev/kvm", os.R_OK | os.W_OK)
    check("guest kernel", ("microvm",) if emulated else _MACHINES, lambda: find_kernel().image)
    if "container" in usable(findings):
        check("a real container", _CONTAINERS, partial(_as_edge, _real_container, home))
    if "vm" in usable(findings):
        check("accelerator", _MACHINES, partial(_accelerator, home))
    return findings


def usable(findings: list[Finding]) -> list[str]:
    return [name for name in SUBSTRATES if all(finding.ok for finding in findings if name in finding.substrates)]


def report(findings: list[Finding]) -> str:
    width, ready = max(len(finding.name) for finding in findings), usable(findings)
    lines = [f"{'ok' if finding.ok else 'MISSING':8}{finding.name:{width}}  {finding.detail}" for finding in findings]
    lines.append("")
    for name in SUBSTRATES:
        missing = ", ".join(finding.name for finding in findings if name in finding.substrates and not finding.ok)
        lines.append(f"{name}: {'ready' if name in ready else f'needs {missing}'}")
    return "\n".join(lines)


def _as_edge(function: Callable[..., str], *arguments: object) -> str:
    """In a process that has the edge's rights."""
    with ProcessPoolExecutor(1, get_context("fork"), rootless.enter_user_namespace) as pool:
        return pool.submit(function, *arguments).result()


def _rights() -> str:
    if os.geteuid():
        raise IsolationUnavailable(rootless.NO_NAMESPACES)
    return "root of a user namespace" if rootless.is_rootless() else "running as root"


def _limits() -> str:
    enforced = rootless.cgroup_limits(Spec(waive=waived_limits()))
    return f"cgroups enforce {' and '.join(sorted(enforced)) or 'none, and they are waived'}"


def _on_path(name: str, package: str) -> str:
    if (path := shutil.which(name)) is None:
        raise IsolationUnavailable(f"needs {name} on PATH: apt-get install {package}")
    return path


def _filesystem(name: str) -> str:
    if name in Path("/proc/filesystems").read_text().split():
        return "in the host's kernel"
    if shutil.which("modprobe") and not subprocess.run(["modprobe", "--dry-run", "--quiet", name]).returncode:
        return "a module of the host's kernel"
    raise IsolationUnavailable(
        f"the host's kernel lacks it: run `modprobe {name}` on the host; "
        "on Ubuntu, first apt-get install linux-modules-extra-$(uname -r)"
    )


def _accelerator(home: Path) -> str:
    if choose_accelerator(home / "run", again=True) == "kvm":
        return "a guest boots with KVM"
    return EMULATION_WARNING


def _real_container(home: Path) -> str:
    return asyncio.run(_try_container(home))


async def _try_container(home: Path) -> str:
    with tempfile.TemporaryDirectory(dir=home, prefix="doctor-") as folder:
        substrate = ContainerSubstrate(Path(folder), ImageStore(images_path(home)))
        try:
            container = await substrate.start(Spec(waive=waived_limits()))
            try:
                result = await container.exec(Command("python3 --version"))
            finally:
                await container.destroy()
        except SandboxError as error:
            if WAIVE_VARIABLE in str(error):
                raise
            advice = _NESTED_CGROUPS if "cannot enter cgroupv2" in str(error) else _PRIVILEGED
            raise IsolationUnavailable(f"{str(error).partition(': run `')[0]}. {advice}") from error
        finally:
            await substrate.close()
    if result.exit_code:
        raise IsolationUnavailable(f"the default image's Python fails: {result.stderr.decode(errors='replace')}")
    return f"ran {result.stdout.decode().strip()}"
