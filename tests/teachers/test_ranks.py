import pytest
import torch
import torch.distributed as dist

from posttrain.teachers import TeacherConfig, TeacherPool
from tests.ranks import on_ranks
from tests.teachers.support import VOCAB, Student, load, make_samples


def train_on(teachers, folders, group):
    config = TeacherConfig(memory_gb=0, batch_tokens=20, wave_tokens=45)
    pool = TeacherPool(folders, config, device="cpu", dtype=torch.float32, vocab_size=VOCAB, group=group)
    samples = make_samples(teachers)
    pool.score(samples)
    read, loads = pool.counters.bytes_read, pool.counters.part_loads
    loss = Student(samples).train(pool, pool.micro_batches(samples, 30))[0]
    pool.score(samples[:1] if teachers[0] == "a" else [])
    return loss, read, loads


WORK = [["a"] * 6 + ["b"], ["c"]]


def train_own_share(rank, folders):
    return train_on(WORK[rank], folders, dist.group.WORLD)


def test_two_ranks_with_disjoint_teachers_share_the_reading(folders):
    results = on_ranks(2, train_own_share, folders)
    models = {name: load(folder) for name, folder in folders.items()}
    for teachers, (loss, _, _) in zip(WORK, results, strict=True):
        samples = make_samples(teachers)
        assert loss == pytest.approx(Student(samples).train_plainly(models, samples)[0], rel=1e-5)
    alone = [train_on(teachers, folders, None) for teachers in WORK]
    total = sum(read for _, read, _ in alone)
    assert sum(read for _, read, _ in results) == total
    assert all(read == pytest.approx(total / 2, rel=0.01) for _, read, _ in results)
    assert results[0][2] == results[1][2] == sum(loads for _, _, loads in alone)
