from copy import deepcopy
from functools import partial
from itertools import product

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from posttrain.models.routing import Recorder, checkpoint_contexts, has_routing, probe_routing, replay_routing
from posttrain.models.training import checkpoint_layer
from posttrain.quant import enable_qat, packed_copy
from tests.ranks import on_ranks
from tests.tiny_models import MOE_ARCHITECTURES, VOCAB_SIZE, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")

TOKENS = (torch.arange(14).view(2, 7) * 37 + 11) % VOCAB_SIZE


def logits(model):
    return model(TOKENS, use_cache=False).logits


def recorded(model):
    return Recorder(model)(partial(logits, model))[1]


def shifted(routing, by=1):
    return (routing + by) % 4


def gradients(model, routings):
    """Of several forward passes and one backward pass."""
    model.zero_grad()
    loss = 0
    for routing in routings:
        with replay_routing(model, routing):
            loss = loss + logits(model).square().mean()
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def gate_weights(architecture, config, scores, chosen):
    """Each model's published formula, from the router's logits."""
    if architecture in ("gpt_oss", "granitemoe"):
        return scores.gather(1, chosen).softmax(1)
    if architecture.startswith("deepseek"):
        scores = scores.sigmoid() if architecture == "deepseek_v3" else torch.nn.functional.softplus(scores).sqrt()
        return config.routed_scaling_factor * torch.nn.functional.normalize(scores.gather(1, chosen), p=1)
    weights = scores.softmax(1).gather(1, chosen)
    return weights / weights.sum(1, keepdim=True) if getattr(config, "norm_topk_prob", True) else weights


def by_formula(architecture, model, routing):
    """A copy whose experts are handed the routing and the formula's weights."""
    model = deepcopy(model)
    blocks = [module for module in model.modules() if hasattr(module, "experts")]

    def route(router, chosen, _, arguments):
        scores = torch.nn.functional.linear(arguments[0], router.weight, getattr(router, "bias", None))
        return arguments[0], chosen, gate_weights(architecture, model.config, scores, chosen)

    for block, chosen in zip(blocks, routing.long().unbind(1), strict=True):
        router = getattr(block, "router", None) or block.gate
        if not hasattr(router, "tid2eid"):
            block.experts.register_forward_pre_hook(partial(route, router, chosen))
    return model


@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
def test_the_choice_is_forced_and_the_router_gives_the_weights_and_learns(architecture, hardware):
    model = tiny_model(architecture)
    routing = shifted(recorded(model))
    oracle = by_formula(architecture, model, routing)
    logits(oracle).square().mean().backward()
    expected = {name: each.grad for name, each in oracle.named_parameters() if each.grad is not None}
    assert not torch.allclose(logits(oracle), logits(model), atol=1e-2)
    model.to(hardware).register_forward_pre_hook(lambda _, arguments: arguments[0].to(hardware))
    torch.testing.assert_close(gradients(model, [routing]), expected, atol=1e-5, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
def test_own_or_unknown_routing_changes_nothing(architecture):
    model = tiny_model(architecture)
    expected, routing = logits(model), recorded(model)
    routing[::2, -1, 0] = routing[:3] = -1
    with replay_routing(model, routing):
        assert torch.equal(logits(model), expected)
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


def test_an_expert_outside_the_best_groups_keeps_its_weight():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    groups = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    config = AutoConfig.for_model("deepseek_v2", vocab_size=VOCAB_SIZE, initializer_range=0.15, **sizes, **groups)
    config.topk_method, ungrouped = "group_limited_greedy", deepcopy(config)
    model, oracle = map(AutoModelForCausalLM.from_config, (config, ungrouped))
    oracle.load_state_dict(model.state_dict())
    assert not torch.allclose(logits(model), logits(oracle))
    with replay_routing(model, recorded(oracle)):
        torch.testing.assert_close(logits(model), logits(oracle))


def checkpoint_by_hand(module, **options):
    forward = module.forward
    module.forward = lambda *arguments, **named: checkpoint(partial(forward, **named), *arguments, **options)


def checkpoint_layers(model, reentrant=None):
    for layer in model.model.layers:
        checkpoint_layer(layer)


def checkpoint_by_transformers(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def checkpoint_by_wrapper(model, reentrant):
    mode = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    for layer in model.model.layers:
        layer.mlp = checkpoint_wrapper(layer.mlp, mode)


def checkpoint_at_two_levels(model, reentrant):
    checkpoint_by_transformers(model, reentrant)
    checkpoint_by_hand(model.model, use_reentrant=False, context_fn=checkpoint_contexts)


def checkpoint_inside_transformers(model, reentrant):
    checkpoint_by_transformers(model, reentrant)
    for layer in model.model.layers:
        layer.mlp = checkpoint_wrapper(layer.mlp)


FOR_BOTH_MODES = (
    checkpoint_by_transformers,
    checkpoint_by_wrapper,
    checkpoint_at_two_levels,
    checkpoint_inside_transformers,
)
CHECKPOINTINGS = [(checkpoint_layers, False), *product(FOR_BOTH_MODES, [False, True])]


def all_gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(("enable", "reentrant"), CHECKPOINTINGS)
@pytest.mark.parametrize("architecture", ["mixtral", "deepseek_v4"])
def test_each_recomputation_has_the_routing_of_its_own_pass(architecture, enable, reentrant):
    plain = tiny_model(architecture).train()
    routings = [shifted(recorded(plain), by) for by in (1, 2)]
    enable(model := deepcopy(plain), reentrant)
    for candidate in (plain, model):
        loss = logits(candidate).square().mean()  # a pass that chooses for itself
        with replay_routing(candidate, routings[0]):
            loss = loss + logits(candidate).square().mean()
        with replay_routing(candidate, routings[1]):
            loss = loss + logits(candidate).square().mean()
            loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close(all_gradients(model), all_gradients(plain))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("known", [None, checkpoint_layers, checkpoint_by_transformers])
@pytest.mark.parametrize("place", ["model", "model.layers.1", "model.layers.1.mlp", "model.layers.1.mlp.gate"])
def test_a_checkpoint_that_would_lose_the_routing_is_refused(place, known, reentrant):
    model = tiny_model("mixtral").train()
    routing = shifted(recorded(model))
    if known:
        known(model, reentrant)
    checkpoint_by_hand(model.get_submodule(place), use_reentrant=reentrant)
    with pytest.raises(ValueError, match="would recompute it without its routing"):
        gradients(model, [routing])


@pytest.mark.parametrize("reentrant", [False, True])
def test_any_checkpoint_may_hold_the_whole_replay(reentrant):
    model = tiny_model("mixtral")
    routing = shifted(recorded(model))
    expected = gradients(deepcopy(model), [routing])

    def loss(scale):
        with replay_routing(model, routing):
            return scale * logits(model).square().mean()

    checkpoint(loss, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    torch.testing.assert_close(all_gradients(model), list(expected.values()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.autograd.graph.save_on_cpu])
def test_other_modes_are_not_taken_for_checkpoints(mode):
    checkpoint_layers(model := tiny_model("mixtral"))
    routing = shifted(recorded(model))
    with replay_routing(model, routing), mode():
        assert torch.equal(recorded(model), routing)


def sharded_gradients(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = tiny_model("qwen3_moe").train()
    routings = [shifted(recorded(model), by) for by in (1, 2)]
    expected, mesh = gradients(deepcopy(model), routings), init_device_mesh("cpu", (2,))
    checkpoint_layers(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    actual = {name: each.full_tensor() for name, each in gradients(model, routings[rank : rank + 1]).items()}
    torch.testing.assert_close(actual, {name: each / 2 for name, each in expected.items()})


def test_ranks_replay_their_own_routing_under_fsdp2():
    on_ranks(2, sharded_gradients)


def test_adapters_on_the_router_and_the_experts():
    peft = pytest.importorskip("peft")
    parameters = ["mlp.gate.weight", "mlp.experts.down_proj"]
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=parameters, init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("qwen3_moe"), config)
    routing = shifted(recorded(model))
    with replay_routing(model, routing):
        actual = logits(model)
    merged = by_formula("qwen3_moe", deepcopy(model).merge_and_unload(), routing)
    torch.testing.assert_close(actual, logits(merged), atol=1e-4, rtol=0)
    assert all(each.any() for each in gradients(model, [routing]).values())


@pytest.mark.parametrize("architecture", ["gpt_oss", "granitemoe"])
def test_quantized_training_and_packed_experts(architecture):
    model = tiny_model(architecture)
    enable_qat(model)
    packed, routing = packed_copy(model), shifted(recorded(model))
    expected = logits(by_formula(architecture, model, routing))
    for each in (model, packed):
        with replay_routing(each, routing):
            torch.testing.assert_close(logits(each), expected, atol=1e-4, rtol=0)
            assert torch.equal(recorded(each), routing)


def test_a_router_without_a_top_k_is_refused():
    model = tiny_model("mixtral")
    assert probe_routing(model, partial(logits, model)) == (2, 2)
    model.model.layers[1].mlp.gate.forward = lambda x: (x, x[:, :2], x[:, :4].argsort()[:, :2])
    with pytest.raises(ValueError, match=r"layers\.1\.mlp does not choose by a top-k"):
        probe_routing(model, partial(logits, model))


def test_a_dense_model_has_no_routing():
    dense = tiny_model("llama")
    assert has_routing(tiny_model("deepseek_v3")) and not has_routing(dense)
    with pytest.raises(ValueError, match="no MoE layers"):
        Recorder(dense)


@pytest.mark.parametrize(
    ("shape", "expert", "message"),
    [
        ((14, 3, 2), 0, "2 MoE layers"),
        ((13, 2, 2), 0, "13 tokens"),
        ((14, 2, 3), 0, "3 experts"),
        ((14, 2, 2), 4, "has 4"),
    ],
)
def test_routing_that_does_not_fit_is_refused(shape, expert, message):
    model = tiny_model("mixtral")
    expected = logits(model)
    with pytest.raises(ValueError, match=message), replay_routing(model, torch.full(shape, expert)):
        logits(model)
    assert torch.equal(logits(model), expected)
