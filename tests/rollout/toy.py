"""A toy model whose next token is a hash of the seed and of all tokens so far, and an engine around it."""

from zlib import crc32

import numpy as np

from posttrain.rollout import Request, Tokens

VOCAB_SIZE = 16


def next_token(seed, context):
    token_id = crc32(repr((seed, list(context))).encode()) * 2654435761 % (1 << 32) * VOCAB_SIZE >> 32
    return token_id, -(token_id + 1) / 8


def unbroken(request):
    """The token ids and finish reason that a request must end with."""
    generated = []
    while len(generated) < request.max_new_tokens:
        generated.append(next_token(request.effective_seed, [*request.prompt_ids, *generated])[0])
        if generated[-1] in request.stop_ids:
            return generated, "stop"
    return generated, "length"


def assert_unbroken(rollouts, requests):
    assert [(rollout.token_ids, rollout.finish_reason) for rollout in rollouts] == list(map(unbroken, requests))
    for rollout in rollouts:
        assert rollout.logprobs == [-(token_id + 1) / 8 for token_id in rollout.token_ids]


def some_requests(count=6, max_new_tokens=20, **settings):
    settings.setdefault("stop_ids", [0])
    return [Request(f"r{i}", [1 + i % 7] * (1 + i % 3), max_new_tokens, **settings) for i in range(count)]


class ToyEngine:
    """Gives each request `burst` tokens a step. `before_step` is called with the engine."""

    def __init__(self, burst=1, before_step=None, with_fields=False):
        self.burst, self.before_step, self.with_fields = burst, before_step, with_fields
        self.policy_version = self.steps = self.sampled = self.widest_batch = 0
        self.running = {}

    def check(self, request):
        if max(request.prompt_ids) >= 1000:
            raise ValueError("outside the vocabulary")

    def submit(self, request, generated):
        assert request.id not in self.running
        self.running[request.id] = request, list(generated)

    def step(self):
        if self.before_step:
            self.before_step(self)
        self.steps += 1
        self.widest_batch = max(self.widest_batch, len(self.running))
        rows = []
        for _ in range(self.burst):
            for request, generated in list(self.running.values()):
                token_id, logprob = next_token(request.effective_seed, [*request.prompt_ids, *generated])
                generated.append(token_id)
                rows.append((request.id, token_id, logprob))
                if token_id in request.stop_ids or len(generated) == request.max_new_tokens:
                    del self.running[request.id]
        self.sampled += len(rows)
        request_ids, token_ids, logprobs = zip(*rows, strict=True)
        fields = {"experts": np.outer(token_ids, [1, 2]).astype(np.int16)} if self.with_fields else {}
        return Tokens(request_ids, token_ids, logprobs, self.policy_version, fields)

    def cancel(self, request_id):
        self.running.pop(request_id, None)

    def suspend(self, folder):
        self.running.clear()

    def restore(self, folder):
        pass

    def close(self):
        self.running.clear()
