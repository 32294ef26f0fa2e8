"""Drafts accepted and FP8's logprob_gap on a real model: python -m benchmarks.real_replies PART

The sampler's noise depends only on seed and position, so acceptance can be counted on finished replies, on any device.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import harness
from posttrain.rollout import LocalEngine, Request
from posttrain_kernels.drafts import LONGEST_MATCH

QUESTIONS = [
    "A train covers 180 km in 2 hours and then 120 km in 3 hours. What is its average speed? Reason step by step.",
    "Solve 3x + 7 = 2x - 5 and then check the answer. Show every step.",
    "Write a Python function that merges two sorted lists, explain it, and give tests.",
    "Explain in detail why the sky is blue and why sunsets are red.",
]
GROUP_SIZE = 4


def draft(sequences, count):
    """What the kernel drafts for the first sequence, in plain Python. A sequence's last token is not yet searched."""
    own, best, drafts = sequences[0], 0, [0] * count
    for sequence in sequences:
        known = sequence[:-1]
        for end in reversed([end for end, token in enumerate(known[:-1]) if token == own[-1]]):
            longest = min(LONGEST_MATCH, end + 1, len(own))
            length = next((back for back in range(longest) if known[end - back] != own[-1 - back]), longest)
            if length > best:
                best, drafts = length, [known[min(end + 1 + ahead, len(known) - 1)] for ahead in range(count)]
    return drafts


def count_passes(prompt, replies, count):
    """Summed over the replies, which decode together. A reply that has ended is no longer searched."""
    whole, passes = [[*prompt, *reply] for reply in replies], 0
    lengths = dict.fromkeys(range(len(replies)), len(prompt) + 1)
    while lengths := {row: length for row, length in lengths.items() if length < len(whole[row])}:
        known = [whole[row][:length] for row, length in lengths.items()]
        for place, (row, length) in enumerate(lengths.items()):
            pairs = zip(draft(known[place:] + known[:place], count), whole[row][length:], strict=False)
            lengths[row] += 1 + next((ahead for ahead, (a, b) in enumerate(pairs) if a != b), count)
        passes += len(lengths)
    return passes


def acceptance(groups, count):
    """Tokens for each pass of a reply, for pairs of a prompt and its replies. A prefill gives the first token."""
    tokens = sum(len(reply) - 1 for _, replies in groups for reply in replies)
    alone = sum(count_passes(prompt, [reply], count) for prompt, replies in groups for reply in replies)
    together = sum(count_passes(prompt, replies, count) for prompt, replies in groups)
    return {"tokens": tokens, "tokens a pass, alone": tokens / alone, "in groups": tokens / together}


def sample(engine, requests):
    """Token ids and log-probabilities, by request id."""
    replies = {request.id: ([], []) for request in requests}
    for request in requests:
        engine.submit(request)
    while engine.pending:
        tokens = engine.step()
        for name, token, logprob in zip(tokens.request_ids, tokens.token_ids, tokens.logprobs, strict=True):
            replies[name][0].append(token)
            replies[name][1].append(logprob)
    return replies


@torch.no_grad()
def logprob_gap(model, request, token_ids, logprobs):
    """The mean distance from the log-probabilities of one plain forward pass."""
    inputs = torch.tensor([[*request.prompt_ids, *token_ids[:-1]]], device=model.device)
    logits = model(inputs, use_cache=False, logits_to_keep=len(token_ids)).logits[0]
    expected = logits.float().log_softmax(1)[range(len(token_ids)), token_ids].cpu()
    return float((expected - torch.tensor(logprobs)).abs().mean())


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("part", choices=["acceptance", "fp8"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, help="by default 384 for acceptance and 48 for fp8")
    options = parser.parse_args()
    report, tokenizer = harness.Report(options), AutoTokenizer.from_pretrained(options.model)
    dtype = torch.bfloat16 if options.device.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    def requests_at(temperature, new_tokens):
        return [
            Request(f"{temperature}/{index}/{member}", ids, new_tokens, temperature, stop_ids=[tokenizer.eos_token_id])
            for index, ids in enumerate(prompts)
            for member in range(GROUP_SIZE)
        ]

    if options.part == "fp8":
        requests = requests_at(1.0, options.new_tokens or 48)
        for cache, weights in [(False, False), (True, False), (False, True), (True, True)]:
            replies = sample(LocalEngine(model, fp8_kv_cache=cache, fp8_weights=weights), requests)
            counts = [len(replies[request.id][0]) for request in requests]
            gaps = [logprob_gap(model, request, *replies[request.id]) for request in requests]
            gap = sum(gap * count for gap, count in zip(gaps, counts, strict=True)) / sum(counts)
            row = {"fp8_kv_cache": cache, "fp8_weights": weights, "tokens": sum(counts), "logprob_gap": gap}
            report.row(f"{options.model}, {dtype}", row)
        return
    for temperature in (1.0, 0.6):
        replies = iter(sample(LocalEngine(model), requests_at(temperature, options.new_tokens or 384)).values())
        groups = [(ids, [next(replies)[0] for _ in range(GROUP_SIZE)]) for ids in prompts]
        for count in (1, 2, 3):
            report.row(options.model, {"temperature": temperature, "drafts": count} | acceptance(groups, count))


if __name__ == "__main__":
    main()
