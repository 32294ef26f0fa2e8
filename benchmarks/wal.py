"""The token log's throughput, recovery time and share of decoding: python -m benchmarks.wal"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.harness import MIB, Report, measure, parser
from benchmarks.local_engine import SMOLLM2_135M
from posttrain.rollout import LocalEngine, Request, RolloutClient, Tokens, WriteAheadLog

CPU = torch.device("cpu")
REQUESTS = 256


class InstantEngine:
    """Gives every request a token in no time, so that what is left is the client and the log."""

    def __init__(self, requests):
        rng, count = np.random.default_rng(0), len(requests)
        token_ids, logprobs = rng.integers(50_000, size=count).tolist(), (-rng.random(count)).tolist()
        self.tokens = Tokens([request.id for request in requests], token_ids, logprobs, 0)

    def step(self):
        return self.tokens

    def ignore(self, *_):
        pass

    check = submit = cancel = suspend = restore = close = ignore


class Stopwatch:
    """An engine that adds up the time spent inside another."""

    def __init__(self, engine):
        self.engine, self.seconds = engine, 0.0

    def __getattr__(self, name):
        method = getattr(self.engine, name)

        def timed(*arguments):
            start = time.perf_counter()
            result = method(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def requests_for(tokens):
    return [Request(f"step 1/prompt {i}", range(64), max(tokens // REQUESTS, 1)) for i in range(REQUESTS)]


def write_log(folder, requests):
    tokens = InstantEngine(requests).tokens
    with WriteAheadLog(folder) as log:
        log.begin(requests)
        for _ in range(requests[0].max_new_tokens):
            log.append(tokens)


def throughput(folder, tokens):
    requests = requests_for(tokens)

    def through_client(name, call):
        with RolloutClient(InstantEngine(requests), folder / name) as client:
            call(client)

    paths = {
        "WriteAheadLog.append": lambda: write_log(folder / "append", requests),
        "client.generate": lambda: through_client("generate", lambda client: client.generate(requests)),
        "client.stream": lambda: through_client("stream", lambda client: sum(1 for _ in client.stream(requests))),
    }
    count = REQUESTS * requests[0].max_new_tokens
    return [{"path": name, "M tokens/s": count / measure(run, CPU)[1] / 1e6} for name, run in paths.items()]


def recovery(folder, tokens):
    requests = requests_for(tokens)
    write_log(folder, requests)

    def recover():
        with WriteAheadLog(folder) as log:
            assert log.all_finished()

    _, seconds, peak = measure(recover, CPU)
    count, size = REQUESTS * requests[0].max_new_tokens, (folder / "tokens.wal").stat().st_size
    return {
        "tokens": count,
        "log MiB": size / MIB,
        "seconds": seconds,
        "ns/token": seconds / count * 1e9,
        "peak MiB": peak,
    }


def share_of_decoding(folder, model, rows, new_tokens):
    """Timed within one run: the difference between two runs would drown in their noise."""
    prompts = torch.randint(model.config.vocab_size, (rows, 16))
    engine = Stopwatch(LocalEngine(model))
    with RolloutClient(engine, folder) as client:
        client.generate(Request(f"warm-up {i}", prompt, 4) for i, prompt in enumerate(prompts))
        requests = [Request(str(i), prompt, new_tokens) for i, prompt in enumerate(prompts)]
        engine.seconds, start = 0.0, time.perf_counter()
        client.generate(requests)
        outside = time.perf_counter() - start - engine.seconds
    return {
        "rows": rows,
        "engine s": engine.seconds,
        "client and log ms": outside * 1e3,
        "% of decoding": 100 * outside / engine.seconds,
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--folder", type=Path, help="where to put the logs; default: the temporary folder")
    arguments.add_argument("--tokens", type=int, default=10_000_000, help="in the largest log")
    arguments.add_argument("--new-tokens", type=int, help="for each request of the decoding runs")
    options = arguments.parse_args()
    report, on_cpu = Report(options), options.device.type == "cpu"
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        report.table(f"Logging from {REQUESTS} requests, syncs included", throughput(folder, options.tokens // 4))
        sizes = [options.tokens // part for part in ((10, 1) if options.quick else (10, 4, 2, 1))]
        report.table("Recovery", [recovery(folder / f"recover-{size}", size) for size in sizes])

        with options.device:
            dtype = torch.float32 if on_cpu else torch.bfloat16
            model = AutoModelForCausalLM.from_config(LlamaConfig(**SMOLLM2_135M), dtype=dtype).eval()
        batches = [16 if on_cpu else 256] if options.quick else [1, 16, 64 if on_cpu else 256]
        new_tokens = options.new_tokens or (64 if on_cpu else 512)
        rows = [share_of_decoding(folder / f"decode-{rows}", model, rows, new_tokens) for rows in batches]
        report.table(f"Decoding {new_tokens} tokens with the shape of SmolLM2-135M", rows)


if __name__ == "__main__":
    main()
