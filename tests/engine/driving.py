"""Drives an engine without a client, and judges what it sampled by plain forward passes."""

import random
from collections import defaultdict

import torch

from posttrain.rollout.request import Request
from tests.tiny_models import VOCAB_SIZE


def prompt(length, seed=0):
    generator = random.Random(seed * 1000 + length)
    return [generator.randrange(3, VOCAB_SIZE) for _ in range(length)]


def mixed_requests():
    """Short and long prompts, twins, and prefixes that end inside a page and past one."""
    long = prompt(70)
    prompts = [prompt(1), prompt(5), long, long, long[:20] + prompt(7), long[:66] + prompt(3), long[:30], prompt(60)]
    return [Request(f"r{index}", ids, max_new_tokens=3 + index) for index, ids in enumerate(prompts)]


class Transcript:
    def __init__(self):
        self.tokens, self.logprobs, self.versions = defaultdict(list), defaultdict(list), defaultdict(list)

    def submit(self, engine, requests):
        for request in requests:
            engine.submit(request, self.tokens[request.id])
        return self

    def step(self, engine, count=1):
        for _ in range(count):
            step = engine.step()
            for name, token, logprob in zip(step.request_ids, step.token_ids, step.logprobs, strict=True):
                self.tokens[name].append(token)
                self.logprobs[name].append(logprob)
                self.versions[name].append(step.policy_version)
        return self

    def finish(self, engine):
        while engine.pending:
            self.step(engine)
        return self


def run(engine, requests):
    return Transcript().submit(engine, requests).finish(engine)


@torch.no_grad()
def forward_logprobs(model, request, tokens):
    token_ids = torch.tensor([[*request.prompt_ids, *tokens]], device=model.device)
    logits = model(token_ids, use_cache=False).logits[0, len(request.prompt_ids) - 1 : -1].double().cpu()
    return (logits / (request.temperature or 1)).log_softmax(-1)[range(len(tokens)), tokens]


def assert_sampled_from(model, requests, transcript, start=0, atol=1e-4):
    for request in requests:
        tokens = transcript.tokens[request.id]
        assert len(tokens) == request.max_new_tokens
        actual = torch.tensor(transcript.logprobs[request.id], dtype=torch.float64)
        torch.testing.assert_close(actual[start:], forward_logprobs(model, request, tokens)[start:], atol=atol, rtol=0)
