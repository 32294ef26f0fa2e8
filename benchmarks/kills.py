"""Real SIGKILLs at random points of sampling with the local engine, in fp32 on CPU: python -m benchmarks.kills"""

import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.harness import Report, parser
from tests.rollout.kills import kill_campaign
from tests.tiny_models import tiny_model


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--kills", type=int, help="default: 200, or 20 with --quick")
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args()
    options.device = torch.device("cpu")  # CUDA does not survive a fork
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    model, kills = tiny_model("llama"), options.kills or (20 if options.quick else 200)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        counts = kill_campaign(model, Path(folder), kills, options.seed)
    row = counts | {"seconds per kill": (time.perf_counter() - start) / kills}
    Report(options).table("Tokens across SIGKILLs, against an unbroken run", [row])
    sys.exit(counts["lost"] + counts["doubled"] + counts["different"] > 0)


if __name__ == "__main__":
    main()
