import pickle
from copy import deepcopy
from functools import partial
from itertools import permutations

import pytest
import torch
from torch import nn

from posttrain.models.training import autocast_experts, checkpoint_layer
from posttrain.patching import FastForwards, Kind, computes_as_its_class, patch, patched, unpatch
from posttrain.quant import enable_qat
from tests.qat.oracle import rounded_model
from tests.tiny_models import tiny_model


class Named(nn.Module):
    name = "class"

    def forward(self):
        return [self.name]


def label(name, module, forward):
    return [name, *forward()]


def wrap(module):
    inner = module.forward
    module.forward = lambda: ["wrapper", *inner()]


def add(kind, module):
    patch(module, kind, partial(label, kind.name))


@pytest.mark.parametrize("steps", list(permutations([partial(add, Kind.QAT), partial(add, Kind.CHECKPOINT), wrap])))
def test_patches_keep_their_order_and_leave_a_wrapper_working(steps):
    module = Named()
    for step in steps:
        step(module)
    assert module().count("wrapper") == 1
    assert [name for name in module() if name != "wrapper"] == ["CHECKPOINT", "QAT", "class"]
    unpatch(module, Kind.CHECKPOINT)
    assert sorted(module()) == ["QAT", "class", "wrapper"]
    unpatch(module, Kind.QAT)
    assert module() == ["wrapper", "class"]


def test_a_patch_reaches_a_module_whose_forward_was_replaced():
    add(Kind.FASTER, module := Named())
    module.forward = lambda: ["replacement"]
    add(Kind.QAT, module)
    assert module() == ["QAT", "replacement"]


def test_a_temporary_patch_gives_way_to_the_earlier_one_and_leaves_no_trace():
    module = Named()
    before = dict(vars(module))
    with patched(module, Kind.ROUTING, partial(label, "outer")):
        with pytest.raises(KeyError), patched(module, Kind.ROUTING, partial(label, "inner")):
            assert module() == ["inner", "class"]
            raise KeyError
        assert module() == ["outer", "class"]
    assert vars(module) == before


@pytest.mark.parametrize("copier", [deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_has_patches_of_its_own(copier):
    add(Kind.QAT, module := Named())
    copy = copier(module)
    copy.name = "copy"
    unpatch(module, Kind.QAT)
    assert (module(), copy()) == (["class"], ["QAT", "copy"])


def test_a_fast_forward_never_hides_a_later_patch():
    add(Kind.FASTER, module := Named())
    assert computes_as_its_class(module)
    fast = FastForwards([(module, lambda: ["fast"])])
    with fast:
        assert module() == ["fast"]
    add(Kind.QAT, module)
    with fast:
        assert module() == ["QAT", "FASTER", "class"] and not computes_as_its_class(module)


def test_qat_autocast_and_checkpointing_give_the_same_gradients_in_any_order():
    plain, ids = tiny_model("mixtral", num_hidden_layers=1), torch.randint(100, (2, 9))

    def experts(model):
        return model.model.layers[0].mlp.experts

    def gradients(model):
        with torch.autocast("cpu", torch.bfloat16):
            model(ids, labels=ids, use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    autocast_experts(experts(oracle := rounded_model(plain)))
    expected = gradients(oracle)
    for steps in permutations([enable_qat, autocast_experts, checkpoint_layer]):
        model = deepcopy(plain)
        for step in steps:
            step(experts(model))
        torch.testing.assert_close(gradients(model), expected, atol=0, rtol=0)
