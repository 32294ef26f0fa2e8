import sys
import threading
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from posttrain.teachers.lockstep import run_in_lockstep


@pytest.fixture(autouse=True, params=["greenlets", "threads"])
def coroutines(request, monkeypatch):
    if request.param == "threads":
        monkeypatch.setitem(sys.modules, "greenlet", None)
    else:
        pytest.importorskip("greenlet")
    before = threading.active_count()
    yield
    assert threading.active_count() <= before


def stages(model, events):
    @contextmanager
    def loaded(name):
        events.append(f"load {name}")
        yield

    return [(None, loaded("start")), *((layer, loaded(index)) for index, layer in enumerate(model))]


def test_passes_take_turns_at_each_layer_in_the_callers_mode(hardware):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(hardware)
    inputs, outputs, events = [torch.randn(size, 4, device=hardware) for size in (1, 2)], [], []
    expected = [model(batch) for batch in inputs]
    for layer in model:
        layer.register_forward_hook(lambda _, __, output: events.append(len(output)))
    with torch.no_grad():
        passes = [lambda batch=batch: outputs.append(model(batch)) for batch in inputs]
        run_in_lockstep(passes, stages(model, events))
    assert events == ["load start", "load 0", 1, 2, "load 1", 1, 2]
    assert all(map(torch.equal, outputs, expected)) and len(outputs) == 2
    assert not any(output.requires_grad for output in outputs)


def test_an_error_in_one_pass_unwinds_the_others():
    model, ended = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), []

    def forward(width):
        try:
            model(torch.zeros(1, width))
        finally:
            ended.append(width)

    with pytest.raises(RuntimeError, match="shapes"):
        run_in_lockstep([partial(forward, width) for width in (4, 3, 4)], stages(model, []))
    assert ended == [3, 4, 4]
    assert not any(layer._forward_pre_hooks for layer in model)
