"""Quick Instruction from one prefill, beside a prefill for each task: python -m benchmarks.quick"""

import random
import string

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks import harness
from benchmarks.local_engine import SMOLLM2_135M
from posttrain.chat import add_special_tokens, chat_format, quick_instructions, quick_prompts
from posttrain.rollout import LocalEngine

URLS = ["https://example.org"]


def new_tokenizer():
    """One token for each character, so that a prompt's length is known."""
    core = Tokenizer(models.BPE({each: index for index, each in enumerate(string.printable)}, []))
    core.decoder = decoders.Fuse()
    add_special_tokens(tokenizer := PreTrainedTokenizerFast(tokenizer_object=core))
    return tokenizer


def on_engine(model, tokenizer, messages, new_tokens, together):
    chat, engine = chat_format(tokenizer), LocalEngine(model, len(tokenizer))
    names = [task.name for task in quick_prompts(chat, messages, urls=URLS)]

    def run():
        return [
            answer.token_ids
            for tasks in ([names] if together else [[name] for name in names])
            for answer in quick_instructions(engine, chat, messages, tasks, urls=URLS, max_new_tokens=new_tokens)
        ]

    return run


def on_generate(model, tokenizer, messages, new_tokens):
    chat, unused = chat_format(tokenizer), list(range(len(tokenizer), model.config.vocab_size))
    options = {"max_new_tokens": new_tokens, "do_sample": False, "suppress_tokens": unused}
    options |= {"eos_token_id": list(chat.stop_ids), "pad_token_id": chat.stop_ids[0]}

    def answer(ids):
        given = torch.tensor([ids], device=model.device)
        return model.generate(given, attention_mask=torch.ones_like(given), **options)[0, len(ids) :].tolist()

    return lambda: [answer(ids) for ids in quick_prompts(chat, messages, urls=URLS).values()]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--new-tokens", type=int, default=8, help="the most in an answer")
    parser.add_argument("--layers", type=int, default=SMOLLM2_135M["num_hidden_layers"])
    options = parser.parse_args()
    report, tokenizer = harness.Report(options), new_tokenizer()

    torch.manual_seed(0)
    # With tied heads, a model that has learnt nothing only repeats its last token.
    config = LlamaConfig(**SMOLLM2_135M | {"num_hidden_layers": options.layers, "tie_word_embeddings": False})
    dtype = torch.bfloat16 if options.device.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(options.device).eval()
    text = "".join(random.Random(0).choices(string.ascii_lowercase, k=options.prompt_tokens))
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text[:32]}]

    case = model, tokenizer, messages, options.new_tokens
    contenders = {
        "posttrain": lambda: on_engine(*case, together=True),
        "LocalEngine, a prefill for each task": lambda: on_engine(*case, together=False),
    }
    if not options.quick:
        contenders["transformers generate, a prefill for each task"] = lambda: on_generate(*case)
    results = harness.race(contenders, options.device, score=list)
    ours = results["posttrain"].score or []
    report.race(
        f"Six tasks on a prompt of {options.prompt_tokens} tokens, up to {options.new_tokens} tokens an answer",
        results,
        **{"equal answers": lambda result: f"{sum(map(list.__eq__, result.score, ours))} of {len(result.score)}"},
    )


if __name__ == "__main__":
    main()
