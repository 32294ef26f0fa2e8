import errno
import resource
import signal

import pytest
import torch

from posttrain.teachers import Counters, cache
from posttrain.teachers.cache import HiddenCache


def test_spills_past_the_budget_and_frees_what_was_used(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SEGMENT_BYTES", 200)
    counters, states = Counters(), torch.randn(8, 4, 16).bfloat16()
    store = HiddenCache(300, tmp_path, counters)
    for key, each in enumerate(states):
        store.put(key, each)
        store.retain(key)
    assert (counters.cache_memory_bytes, counters.cache_disk_bytes) == (2 * 128, 6 * 128)
    assert not list(tmp_path.iterdir())
    for key, each in enumerate(states):
        assert torch.equal(store.get(key), each)
        store.release(key)
        assert key not in store
    assert (counters.cache_memory_bytes, counters.cache_disk_bytes, counters.peak_cache_bytes) == (0, 0, 8 * 128)


def test_a_write_that_runs_out_of_room_leaves_no_entry(tmp_path):
    store, states = HiddenCache(0, tmp_path, Counters()), torch.randn(3, 256, 256)
    store.put(0, states[0])
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (states[0].nbytes * 3 // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write hidden states") as caught:
            store.put(1, states[1])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG
    assert 1 not in store
    store.put(2, states[2])
    assert torch.equal(store.get(0), states[0])
    assert torch.equal(store.get(2), states[2])


def test_an_unusable_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot keep hidden states"):
        HiddenCache(0, tmp_path / "file", Counters())
