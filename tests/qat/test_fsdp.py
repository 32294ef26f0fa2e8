import os
import subprocess
import sys
from pathlib import Path


def test_training_rollout_and_export_agree_under_fsdp2(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    commands = ([sys.executable, "-m", "tests.qat.fsdp_rank", rank, tmp_path] for rank in "01")
    ranks = [subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) for command in commands]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
