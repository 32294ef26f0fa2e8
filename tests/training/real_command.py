"""The commands `vllm` and `sglang` with as much of their own code as runs on a CPU. See fake_command.install.

Theirs are the argument parsers, the applications with all routes, request models and key checks, and the workers'
weight updates. vLLM's model and loader are real too. The schedulers, the kernels and the tokens are not.
"""

import base64
import io
import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import numpy as np
import torch
import uvicorn
from safetensors.torch import load_file

from tests.training import without_gpus

TOKEN, LOGPROB = 7, -0.5


def differences(held, expected):
    """The names of those that are not the same, bit for bit."""
    names = held.keys() & expected.keys()
    same = {name for name in names if held[name].dtype == expected[name].dtype}
    same = {
        name for name in same if torch.equal(*(t.flatten().view(torch.uint8) for t in (held[name], expected[name])))
    }
    return {"compared": len(names), "differing": sorted((held.keys() | expected.keys()) - same)}


def vllm_app(arguments):
    from tests.training import vllm_loader

    sys.modules["vllm.entrypoints.serve.sagemaker.api_router"] = MagicMock(
        sagemaker_standards_bootstrap=lambda app: app
    )
    from vllm.config import set_current_vllm_config
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.launchers.app import build_app
    from vllm.entrypoints.openai.models.serving import BaseModelPath, OpenAIServingModels
    from vllm.entrypoints.serve.dev.server_info import api_router as server_info
    from vllm.model_executor.model_loader import base_loader, get_model_loader, reload, utils
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.worker.gpu_worker import Worker

    vllm_loader.stub_hardware()
    current_platform.__class__.is_sleep_mode_available = lambda *_: True
    server_info._get_system_env_info_cached = dict
    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(arguments)
    command.validate(args)
    args.model, args.enforce_eager = args.model_tag, True
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
    without_gpus.open_shared_files()
    without_gpus.broadcast_through_a_store()
    # What would rearrange the weights for the kernels.
    utils.process_weights_after_loading = lambda *_: None
    base_loader.process_weights_after_loading = lambda model, *_: reload.direct.record_checkpoint_layout(model)
    with set_current_vllm_config(config):
        vllm_loader.init_distributed_environment(1, 0, f"file://{vllm_loader.scratch.name}/meeting", 0, "gloo")
        vllm_loader.ensure_model_parallel_initialized(1, 1)
        load = partial(get_model_loader(config.load_config).load_model, config)
        model = load(config.model_config)

    def weights(model):
        named = model.named_parameters()
        return {name: tensor.data for name, tensor in named if not name.endswith(("_zero_point", "prob_scale"))}

    def compare(folder):
        config.model_config.model = folder
        config.compilation_config.static_forward_context.clear()  # it refuses a second layer of the same name
        with set_current_vllm_config(config):
            return differences(weights(model), weights(load(config.model_config)))

    worker = object.__new__(Worker)
    device = SimpleNamespace(type="cpu", index=0) if args.enable_sleep_mode else torch.device("cpu")
    vars(worker).update(
        weight_transfer_engine=WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, device, model
        ),
        vllm_config=config,
        rank=0,
        compare=compare,
        model_runner=MagicMock(extensible_kv_cache=None),
        _kv_cache_reclaimable=None,
        _weight_update_active=False,
        _weight_update_is_draft=False,
        _incomplete_weight_updates=set(),
        _weight_update_kv_cache_loan=ExitStack(),
    )

    class Client:
        init_weight_transfer_engine = AsyncLLM.init_weight_transfer_engine
        shutdown_weight_transfer_engine = AsyncLLM.shutdown_weight_transfer_engine
        start_weight_update, update_weights = AsyncLLM.start_weight_update, AsyncLLM.update_weights
        finish_weight_update, check_health = AsyncLLM.finish_weight_update, AsyncMock()
        version, lacks = "default", frozenset()

        async def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
            assert "weights" not in self.lacks or method.startswith(("init", "shutdown"))
            assert method != "update_weights" or self.lacks, "it would sample from half of the weights"
            return [getattr(worker, method)(*args, **kwargs or {})]

        async def sleep(self, level, *_):
            assert (level, args.enable_sleep_mode) == (2, True)
            self.lacks = {"weights", "kv_cache"}
            for name, tensor in weights(model).items():
                if name in model._required_params:
                    tensor.fill_(3)

        async def wake_up(self, tags):
            assert set(tags) <= self.lacks
            self.lacks -= set(tags)
            return not self.lacks

        async def pause_generation(self, mode, clear_cache):
            self.lacks |= {"scheduling"}

        async def resume_generation(self):
            self.lacks -= {"scheduling"}

        async def update_weight_version(self, version):
            self.version = version

        async def get_weight_version(self):
            return self.version

    async def events(budget, logprobs, **fields):
        assert not client.lacks
        for count in range(1, budget + 1):
            choice = {"token_ids": [TOKEN], "logprobs": logprobs} | fields
            yield f"data: {json.dumps({'choices': [choice], 'usage': {'completion_tokens': count}})}\n\n"

    async def create_completion(request, raw_request):
        return events(request.to_sampling_params(request.max_tokens).max_tokens, {"token_logprobs": [LOGPROB]})

    async def serve_tokens(request, raw_request):
        assert config.model_config.return_sampling_mask
        assert config.aux_output_config.enable_return_routed_experts
        budget, stored = request.sampling_params.max_tokens, io.BytesIO()
        np.save(stored, np.tile([0, 1], (len(request.token_ids) + budget - 1, len(model.model.layers), 1)))
        fields = {"sampling_mask": [[TOKEN]], "routed_experts": base64.b64encode(stored.getvalue()).decode()}
        return events(budget, {"content": [{"logprob": LOGPROB}]}, **fields)

    client, app = Client(), build_app(args, ("generate",), config.model_config)
    client.model_config, client.renderer, client.input_processor = config.model_config, MagicMock(), MagicMock()
    app.state.engine_client, app.state.vllm_config, app.state.enable_server_load_tracking = client, config, False
    app.state.openai_serving_models = OpenAIServingModels(client, [BaseModelPath(args.model, args.model)])
    app.state.openai_serving_completion = SimpleNamespace(create_completion=create_completion)
    app.state.serving_tokens = SimpleNamespace(serve_tokens=serve_tokens)
    return app, args


def sglang_app(arguments):
    sys.modules["torchvision._meta_registrations"] = MagicMock()
    from sglang.srt.entrypoints import http_server
    from sglang.srt.managers import tp_worker
    from sglang.srt.managers.scheduler_components import weight_updater as scheduler_side
    from sglang.srt.model_executor.model_runner_components import weight_updater as runner_side
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.server_args import prepare_server_args

    args, model = prepare_server_args(arguments[1:]), torch.nn.Module()
    without_gpus.open_shared_files()
    torch.cuda.device_count, torch.cpu.current_device = lambda: 1, lambda: "cpu"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel = MagicMock(tp_size=1, pp_size=1, tp_rank=0, pp_rank=0)
    for module in (tp_worker, scheduler_side, runner_side):
        module.get_parallel, module.assert_weight_cache_inactive = lambda: parallel, MagicMock()
    scheduler_side.control_request_barrier = MagicMock()
    scheduler_side.control_request_all_gather_object = lambda value: [value]
    held, state = {}, SimpleNamespace(version="default", is_paused=False)

    def load_weights(tensors):
        assert state.is_paused
        assert "weights" not in scheduler.offload_tags
        held.update(tensors)  # without a copy, as SGLang keeps halves of fused weights

    model.load_weights = load_weights
    unused = dict.fromkeys(["model_config", "update_model_fields", "recapture_cuda_graph", "get_model_runner"])
    updater = runner_side.WeightUpdater(
        tp_rank=0, device="cpu", gpu_id=0, custom_weight_loaders={}, get_model=lambda: model, **unused
    )
    runner_side.WeightUpdater.load_rejection = lambda *_: None
    runner = MagicMock(weight_updater=updater, model=model, device="cpu")
    worker = MagicMock(model_runner=runner, weight_update_runners=lambda: [("target", runner)])
    for name in ("deserialize_own_rank", "init_weights_update_group", "destroy_weights_update_group"):
        setattr(worker, name, partial(getattr(tp_worker.TpModelWorker, name), worker))
    scheduler_side.assert_empty = MagicMock()
    scheduler = scheduler_side.SchedulerWeightUpdaterManager(
        tp_worker=worker,
        draft_worker=None,
        memory_saver_adapter=MagicMock(enabled=False, pause=lambda tag: held.clear()),
        flush_cache=MagicMock(),
        is_fully_idle=lambda **_: state.is_paused and args.enable_memory_saver,
        scheduler=MagicMock(),
    )

    class Manager:
        """In place of the tokenizer's process, which passes each request on to the scheduler."""

        model_path = served_model_name = args.model_path
        server_args, is_generation, startup_time, gracefully_exit, server_status = args, True, 0, False, None
        model_config = get_internal_state = AsyncMock(return_value=[])
        flush_cache = AsyncMock(return_value=SimpleNamespace(success=True))
        abort_request, create_abort_task = MagicMock(), MagicMock(return_value=None)

        def __getattr__(self, name):
            async def call(request, _):
                result = getattr(scheduler, name)(request)
                success, message = getattr(result, "success", True), getattr(result, "message", "")
                assert success or "memory" not in name, message
                return success, message

            return call

        def config_value(self, name):
            return state.version if name == "weight_version" else None

        async def update_weight_version(self, request):
            state.version = request.new_version

        async def pause_generation(self, request):
            state.is_paused = request.mode == "abort"

        async def continue_generation(self, request):
            assert not scheduler.offload_tags
            state.is_paused = False

        async def get_weights_by_name(self, request, _):
            """The test's way in: the name is that of a folder to compare with."""
            return differences(held, load_file(Path(request.name, "model.safetensors")))

        async def generate_request(self, request, _):
            assert not state.is_paused
            for count in range(1, SamplingParams(**request.sampling_params).max_new_tokens + 1):
                meta = {"completion_tokens": count, "weight_version": state.version}
                yield {"meta_info": meta | {"output_token_logprobs": [[LOGPROB, TOKEN, None]]}}

    http_server.get_serving = lambda: args
    http_server.build_model_info_fields = lambda *_: {}
    http_server.build_server_info = lambda *_: (
        {"max_req_input_len": args.context_length - 6}
        | {
            name: getattr(args, name)
            for name in ("model_path", "dtype", "quantization", "tp_size", "dp_size", "pp_size")
        }
    )
    http_server.envs.SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION.set(False)
    http_server.app.state.openai_serving_chat = SimpleNamespace(
        supports_inline_system=True, supports_mistral_common_thinking=False
    )
    http_server.set_global_state(SimpleNamespace(tokenizer_manager=Manager(), scheduler_info={}))
    return http_server.app, args


if __name__ == "__main__":
    kind, _, *arguments = sys.argv[1:]
    app, args = (vllm_app if kind == "vllm" else sglang_app)(arguments)
    uvicorn.run(app, host=args.host, port=args.port, lifespan="off", log_level="warning")
