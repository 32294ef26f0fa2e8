import subprocess
import sys

import pytest

HELP = (
    "import contextlib, posttrain.cli\nwith contextlib.suppress(SystemExit): posttrain.cli.main(['distill', '--help'])"
)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (HELP, "torch"),
        ("import posttrain.rollout", "torch"),
        ("import posttrain.losses, posttrain.data, posttrain.quant, posttrain.quant.indexer", "transformers"),
    ],
    ids=["help", "rollout", "tensor modules"],
)
def test_imports_stay_light(code, absent):
    check = f"\nimport sys; assert {absent!r} not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code + check], stdout=subprocess.DEVNULL).returncode == 0
