import importlib.util
import os
import tempfile

import pytest

from tests.programs import require_program
from tests.sandbox.edges import container_names, require_containers, run_program


def test_two_ray_nodes(tmp_path, tmp_path_factory, monkeypatch):
    require_containers()
    if importlib.util.find_spec("ray") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Ray: pip install 'posttrain[ray]'")
    monkeypatch.setenv("POSTTRAIN_SANDBOX_IMAGES", str(tmp_path_factory.getbasetemp() / "images"))
    # Ray gets nothing but loopback, and none of its processes outlives the test.
    alone = [require_program("unshare"), "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    shell = ["sh", "-c", '"$0" link set lo up && "$@"; exit $?', require_program("ip")]
    with tempfile.TemporaryDirectory() as short:  # Ray keeps sockets there, whose paths cannot be long
        for name in ("RAY_TMPDIR", "HOME"):
            monkeypatch.setenv(name, short)
        assert "a node returns" in run_program("two_nodes", tmp_path, prefix=alone + shell, timeout=240)
    assert not container_names(tmp_path / "head") and not container_names(tmp_path / "worker")
