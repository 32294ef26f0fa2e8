"""Planning, loading and memory of posttrain.data, beside TRL and datasets: python -m benchmarks.data"""

import multiprocessing
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch

from benchmarks import harness
from posttrain.data import Loader, Plan, Sample, Store, pack
from posttrain.data.loader import position_ids
from posttrain.losses import Head, Target, fused_kl
from posttrain.prefetch import to_device

CPU = torch.device("cpu")
CAPACITY = 4096
# ranks, samples in a mini-batch, teachers; the first two are the headline
PLANS = [(1, None, 1), (8, None, 4), (64, None, 4), (8, 16384, 4), (8, 1024, 4)]
READERS = 4
WIDTH = 16


def draw_lengths(count):
    return np.random.default_rng(0).lognormal(6, 0.9, count).clip(2, CAPACITY).astype(np.int64)


def metadata(lengths, teachers=1):
    random, count = np.random.default_rng(1), len(lengths)
    names = pa.array(random.integers(teachers, size=count)).cast(pa.string())
    weights = pa.MapArray.from_arrays(np.arange(count + 1, dtype=np.int32), names, np.ones(count))
    return pa.table(
        {"id": pa.array(random.permutation(count)).cast(pa.string()), "length": lengths, "teachers": weights}
    )


def arrow_dataset(lengths):
    from datasets import Dataset, disable_progress_bars

    disable_progress_bars()
    offsets = np.append(0, lengths.cumsum())
    columns = {"input_ids": np.ones(offsets[-1], np.int32), "loss_mask": np.ones(offsets[-1], np.int8)}
    table = pa.table({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()})
    return Dataset(table, fingerprint="benchmark")


def fill(folder, lengths, width=0):
    store = Store(folder)
    with store.writer(durable=False) as writer:
        for index, length in enumerate(lengths):
            fields = {"hidden": torch.full((length, width), 0.1, dtype=torch.bfloat16)} if width else {}
            writer.append(Sample(str(index), torch.ones(length, dtype=torch.int32), torch.arange(length) > 0, fields))
    return store


def planning(report, count, cases):
    lengths, rows = draw_lengths(count), []
    for ranks, batch_size, teachers in cases:
        table = metadata(lengths, teachers)
        make = partial(Plan, table, CAPACITY, batch_size=batch_size, world_size=ranks)
        batches, seconds = harness.timed(lambda make=make: list(make()), CPU)
        used = sum(ranks * len(batch.rows[0]) for batch in batches)
        rows.append(
            {
                "ranks": ranks,
                "mini-batch": batch_size or "all",
                "teachers": teachers,
                "seconds": seconds,
                "% over the bound on rows": 100 * (used / np.ceil(lengths.sum() / CAPACITY) - 1),
                "worst imbalance %": 100 * max(max(batch.costs) / np.mean(batch.costs) - 1 for batch in batches),
            }
        )
    report.table(f"Planning {count} samples, every mini-batch laid out", rows)


def packing(report, count):
    lengths = draw_lengths(count)
    table, bound = metadata(lengths), np.ceil(lengths.sum() / CAPACITY)

    def trl():
        from trl import pack_dataset

        dataset = arrow_dataset(lengths).select_columns("input_ids")
        return lambda: len(pack_dataset(dataset, CAPACITY, strategy="bfd"))

    contenders = {
        "posttrain": lambda: lambda: len(Plan(table, CAPACITY)[0].rows[0]),
        "posttrain, pack alone": lambda: lambda: int(pack(lengths, CAPACITY).max()) + 1,
        "trl pack_dataset (also moves the tokens)": trl,
    }
    results = harness.race(contenders, CPU, score=lambda rows: 100 * (rows / bound - 1), seconds=2.0)
    report.race(f"Packing {count} samples", results, **{"% over the bound": lambda result: result.score})


def loading(report, folder, count, device):
    """Every contender follows the same plan, and delivers ids, mask, positions and boundaries to the device."""
    lengths = draw_lengths(count)
    store = fill(folder / "loading", lengths.tolist())
    plan = Plan(store.metadata(), CAPACITY, batch_size=1024)
    rows = [row.tolist() for batch in plan for row in batch.rows[0]]

    def ours():
        for batch in Loader(store, plan, device=device):
            for micro in batch:
                yield micro.token_ids, micro.loss_mask, micro.position_ids, micro.cu_seqlens

    def from_arrow(part):
        columns = [column.combine_chunks() for column in part.columns]
        return [column.flatten().to_numpy().copy() for column in columns], columns[0].value_lengths().to_pylist()

    def from_numpy(part):
        return [np.concatenate(column) for column in part.values()], [len(ids) for ids in part["input_ids"]]

    def theirs(kind, convert):
        from datasets import load_from_disk

        arrow_dataset(lengths).save_to_disk(folder / kind)
        dataset = load_from_disk(folder / kind).with_format(kind)

        def batches():
            for row in rows:
                columns, sizes = convert(dataset[row])
                arrays = [*columns, np.array([0, *sizes]).cumsum(dtype=np.int32)]
                yield [to_device(each, device) for each in (*map(torch.from_numpy, arrays), position_ids(sizes))]

        return partial(count_tokens, batches)

    def count_tokens(batches):
        return sum(len(tensors[0]) for tensors in batches())

    contenders = {
        "posttrain": lambda: partial(count_tokens, ours),
        "datasets, arrow format": partial(theirs, "arrow", from_arrow),
        "datasets, numpy format": partial(theirs, "numpy", from_numpy),
    }
    results = harness.race(contenders, device, score=int, seconds=3.0)
    speed = {"million tokens / s": lambda result: result.score / result.seconds / 1e6}
    report.race(f"Shuffled, packed batches of {count} samples", results, **speed)


def train(store, capacity, batch_size, device):
    """Every sample is loaded and read. The loss, which takes most of the time, runs in the second mini-batch only."""
    embedding, head, teacher = (torch.randn(32, WIDTH, device=device) for _ in range(3))
    head.requires_grad_()
    plan = Plan(store.metadata(), capacity, batch_size=batch_size)
    for batch in Loader(store, plan, device=device):
        for micro in batch:
            scored = micro.trained_indices - 1
            target = Target(micro.fields["hidden"][scored].float(), Head(teacher))
            hidden = embedding[micro.token_ids[scored]]
            if batch.index == 1:
                fused_kl(hidden, Head(head), [target]).loss.backward()


def growth(report, folder, long, count, device):
    cases = {
        f"{long} tokens": (lambda scale: [long] * 2 * scale, long, 1),
        "short": (lambda scale: draw_lengths(count * scale).tolist(), 8 * CAPACITY, 512),
    }
    train(fill(folder / "warm-up", [64, 64], WIDTH), 64, 1, device)
    rows = []
    for name, (lengths, capacity, batch_size) in cases.items():
        for scale in (1, 10):
            store = fill(folder / f"{name}-{scale}", lengths(scale), WIDTH)
            run = partial(train, store, capacity, batch_size, device)
            _, seconds, peak = harness.measure(run, device)
            size = sum(path.stat().st_size for path in store.folder.iterdir()) / harness.MIB
            rows.append({"samples": name, "store MiB": size, "seconds": seconds, "peak MiB": peak})
            store.drop(store.metadata())
    report.table("Store, plan, loader and fused_kl as the store grows tenfold", rows)


def hold(way, store, rank, readers):
    if way == "Store.read, all of it in each":
        samples = store.read(store.metadata())
    else:
        is_shared = way == "Loader, a share in each"
        table = store.metadata()
        plan = Plan(table, max(table["length"].to_pylist()), world_size=readers if is_shared else 1)
        samples = [micro for batch in Loader(store, plan, rank if is_shared else 0) for micro in batch]
    for each in samples:
        for tensor in (each.token_ids, each.loss_mask.view(torch.uint8), each.fields["hidden"].view(torch.uint8)):
            tensor.numpy().max()
    return samples


def reader(pipe):
    while (request := pipe.recv()) != "stop":
        held = hold(*request) if request else None
        pipe.send(held is not None)


def sharing(report, folder, long):
    store, context = fill(folder / "sharing", [long] * 8, WIDTH), multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(READERS)]
    processes = [context.Process(target=reader, args=(theirs,), daemon=True) for _, theirs in pipes]
    for process, (_, theirs) in zip(processes, pipes, strict=True):
        process.start()
        theirs.close()

    def total_mib(way, readers):
        for rank, (pipe, _) in enumerate(pipes):
            pipe.send((way, store, rank, readers) if rank < readers else None)
            pipe.recv()
        return sum(psutil.Process(process.pid).memory_full_info().pss for process in processes) / harness.MIB

    rows = []
    for way in ("Store.read, all of it in each", "Loader, all of it in each", "Loader, a share in each"):
        total_mib(way, READERS)  # so that code loaded on first use counts as the interpreters'
        idle, one, four = (total_mib(way, readers) for readers in (0, 1, READERS))
        rows.append({"way": way, "one MiB": one - idle, "four MiB": four - idle, "ratio": (four - idle) / (one - idle)})
    for process, (pipe, _) in zip(processes, pipes, strict=True):
        pipe.send("stop")
        process.join()
    report.table("PSS of reading processes, less their interpreters", rows)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    options = parser.parse_args()
    report = harness.Report(options)

    def scaled(size):
        return max(2, int(size * options.scale))

    planning(report, scaled(1_000_000), PLANS[:2] if options.quick else PLANS)
    packing(report, scaled(10_000 if options.quick else 100_000))
    with tempfile.TemporaryDirectory(prefix="posttrain-") as name:
        loading(report, Path(name), scaled(20_000), options.device)
        growth(report, Path(name), scaled(1 << 20), scaled(2000), options.device)
        if psutil.LINUX and not options.quick:
            sharing(report, Path(name), scaled(1 << 20))


if __name__ == "__main__":
    main()
