"""Loopback servers that speak as vLLM's and SGLang's sources do, around the toy model."""

import base64
import contextlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from tests.rollout.toy import next_token

CONTEXT = 100
END_TOKEN = 5


def support_of(token, ties=0):
    return [token + 100 + tie for tie in range(ties)] + [token, token + 50]


def experts_of(token_ids):
    """For all positions but the last, in a model of three layers whose first is dense."""
    return np.array(
        [[[0, 0], [token % 4, 4 + place % 3], [place % 4, 7]] for place, token in enumerate(token_ids[:-1])]
    )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or b"null")
        self.server.calls.append((self.path, body, self.headers.get("Authorization")))
        with contextlib.suppress(ConnectionError):
            if self.server.dead:
                self.close_connection = True
            elif self.path == self.server.route:
                self.generate(body)
            else:
                self.answer(*self.server.control(self.path, body))

    def generate(self, body):
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self.answer(fault, {"error": {"message": "not now", "code": fault}})
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        previous = None
        for count, event in enumerate(self.server.events(body), 1):
            line = b"data: %s\n\n" % json.dumps(event).encode()
            if count == 3 and fault:
                if fault == "skip":
                    continue
                if fault in ("cut", "die"):
                    self.server.dead, self.close_connection = fault == "die", True
                    return self.chunk(line[:-9])
                if fault == "stall":
                    return self.rfile.read(1)  # until the client hangs up
                if fault != "done":
                    last = self.server.abort(previous) if fault == "abort" else {"error": {"code": 500}}
                    self.chunk(b"data: %s\n\n" % json.dumps(last).encode())
                break
            self.chunk(line[:7])
            self.chunk(line[7:])
            previous = event
        self.chunk(b"data: [DONE]\n\n")
        self.chunk(b"")

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def answer(self, status, content):
        data = b"" if content is None else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class FakeServer(ThreadingHTTPServer):
    """Each entry of `faults` spoils one generation: an HTTP status, or what happens at its third event.

    Tokens depend on the weights and the context alone. As in the real servers, a prefix cache keeps old weights alive.
    """

    request_queue_size, keeps, ties = 128, True, 0

    def __init__(self, faults=(), port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.settings = {}  # what it was started with, under the server's own names
        self.url, self.faults, self.calls, self.dead = f"http://127.0.0.1:{self.server_port}", list(faults), [], False
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def restart(self):
        self.weights, self.label, self.prefix_cache, self.is_updating = "first", "default", {}, False

    def generations(self):
        return [body for path, body, _ in self.calls if path == self.route]

    def sample(self, prompt, budget, stop_ids, salt=None):
        """Bursts of one or two tokens, each with the finish reason so far."""
        weights, output, burst = self.prefix_cache.setdefault(salt, self.weights), [], []
        while True:
            burst.append(next_token(weights, prompt + output))
            output.append(burst[-1][0])
            reason = "stop" if output[-1] in stop_ids else "length" if len(output) == budget else None
            if reason or len(output) % 3 != 2:
                yield burst, reason
                burst = []
            if reason:
                return

    def handle_error(self, *_):
        pass


class FakeVLLM(FakeServer):
    route, dev_mode, logprobs_mode = "/v1/completions", True, "raw_logprobs"

    def control(self, path, body):
        if path == "/health":
            return 200, None
        if path == "/v1/models":
            return 200, {
                "object": "list",
                "data": [{"id": "toy", "max_model_len": CONTEXT, "root": self.settings.get("model")}],
            }
        match path if self.dev_mode else None:
            case "/server_info?config_format=json":
                return 200, {"vllm_config": {"model_config": {"logprobs_mode": self.logprobs_mode} | self.settings}}
            case "/collective_rpc" if body["method"] == "reload_weights":
                if body["kwargs"]["weights_path"].endswith("missing"):
                    return 500, {"error": {"message": "no such folder"}}
                self.weights = body["kwargs"]["weights_path"]
                return 200, {"results": [None]}
            case "/update_weight_version":
                self.label = body["new_version"]
                return 200, {"success": True, "new_version": self.label}
            case "/weight_info":
                return 200, {"weight_version": self.label}
            case "/start_weight_update" | "/finish_weight_update":
                if self.is_updating == path.startswith("/start"):
                    return 500, {"error": {"message": "an update is open" if self.is_updating else "none is open"}}
                self.is_updating = not self.is_updating
                return 200, {}
            case "/pause?mode=abort" | "/resume":
                return 200, {}
        return 404, {"detail": "Not Found"}

    def events(self, body):
        stop_ids = body["stop_token_ids"] + [END_TOKEN] * (not body.get("ignore_eos"))
        count = 0
        for burst, reason in self.sample(body["prompt"], body["max_tokens"], stop_ids, body.get("cache_salt")):
            count += len(burst)
            choice = {
                "index": 0,
                "text": "",
                "logprobs": {"token_logprobs": [logprob for _, logprob in burst]} if "logprobs" in body else None,
                "finish_reason": reason,
                "token_ids": [token for token, _ in burst] if body.get("return_token_ids") else None,
            }
            usage = {"usage": {"completion_tokens": count}}
            yield {"choices": [choice]} | (usage if body["stream_options"]["continuous_usage_stats"] else {})
        yield {"choices": []} | usage

    def abort(self, previous):
        choice = {"index": 0, "text": "", "logprobs": {"token_logprobs": []}, "finish_reason": "abort", "token_ids": []}
        return previous | {"choices": [choice]}


class FakeTokenVLLM(FakeVLLM):
    route, logprobs_mode = "/inference/v1/generate", "processed_logprobs"

    def events(self, body):
        sequence = list(body["token_ids"])
        for event in super().events(
            body | body["sampling_params"] | {"prompt": body["token_ids"], "return_token_ids": 1}
        ):
            for choice in event["choices"]:
                sequence += choice["token_ids"]
                choice["logprobs"] = {"content": [{"logprob": each} for each in choice["logprobs"]["token_logprobs"]]}
                masks, stored = [support_of(token, self.ties) for token in choice["token_ids"]], io.BytesIO()
                np.save(stored, experts_of(sequence).astype(np.uint8))
                experts = base64.b64encode(stored.getvalue()).decode() if choice["finish_reason"] else None
                choice |= {"sampling_mask": masks, "routed_experts": experts} if self.keeps else {}
            yield event


class FakeSGLang(FakeServer):
    route, incremental = "/generate", False

    def control(self, path, body):
        match path:
            case "/server_info":
                return 200, {
                    "max_req_input_len": CONTEXT,
                    "incremental_streaming_output": self.incremental,
                } | self.settings
            case "/health":
                return 200, None
            case "/model_info":
                known = {"model_type": self.settings.get("model_type")}
                return 200, {"model_path": self.weights, "weight_version": self.label} | known
            case "/update_weights_from_disk":
                if body["model_path"].endswith("missing"):
                    return 400, {"success": False, "message": "no such folder"}
                self.weights, self.label = body["model_path"], body["weight_version"]
                if body.get("flush_cache", True):
                    self.prefix_cache.clear()
                return 200, {"success": True, "message": "", "num_paused_requests": 0}
        return 404, {"detail": "Not Found"}

    def events(self, body):
        sampling, entries, label = body["sampling_params"], [], self.label
        stop_ids = [] if sampling["ignore_eos"] else [*sampling["stop_token_ids"], END_TOKEN]
        for burst, reason in self.sample(body["input_ids"], sampling["max_new_tokens"], stop_ids):
            entries += [[logprob, token, None] for token, logprob in burst]
            shown = entries[-len(burst) :] if self.incremental else list(entries)
            meta = {
                "finish_reason": reason and {"type": reason, "matched": burst[-1][0]},
                "completion_tokens": len(entries),
                "weight_version": label,
            }
            logprobs = {"output_token_logprobs": shown} if body["return_logprob"] else {}
            if body.get("return_sampling_mask") and self.keeps:
                logprobs = {
                    "output_token_logprobs": [[logprob - 1, token, None] for logprob, token, _ in shown],
                    "output_token_sampling_mask": [support_of(token, self.ties) for _, token, _ in shown],
                    "output_token_sampling_logprobs": [logprob for logprob, _, _ in shown],
                }
            if body.get("return_routed_experts") and self.keeps and reason:
                experts = experts_of(body["input_ids"] + [token for _, token, _ in entries])
                meta["routed_experts"] = base64.b64encode(experts.astype(np.int32).tobytes()).decode()
            yield {"text": "", "output_ids": [token for _, token, _ in shown], "meta_info": meta | logprobs}

    def abort(self, previous):
        meta = previous["meta_info"] | {"finish_reason": {"type": "abort", "message": "Aborted"}}
        return {"text": "", "output_ids": previous["output_ids"][-1:], "meta_info": meta}


class FakeIncrementalSGLang(FakeSGLang):
    incremental = True
