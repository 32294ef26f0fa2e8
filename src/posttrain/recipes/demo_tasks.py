"""The demo's checkable tasks on strings of digits, and the tiny mixture-of-experts models that learn them."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

DIGITS = 6
TASKS: dict[str, Callable[[str], str]] = {
    "reverse": lambda digits: digits[::-1],
    "sort": lambda digits: "".join(sorted(digits)),
    "shift": lambda digits: "".join(str((int(digit) + 3) % 10) for digit in digits),
}
# What the common base knows before any specialist is made from it.
BASE_TASK = "copy"
_ANSWERS: dict[str, Callable[[str], str]] = {BASE_TASK: str, **TASKS}
_TOKENS = ["<end>", "=", *"0123456789", *_ANSWERS]
_IDS = {token: index for index, token in enumerate(_TOKENS)}


def split_inputs(seed: int, training: int, held_out: int) -> tuple[list[str], list[str]]:
    """Strings of digits, none of them in both lists."""
    numbers = [f"{number:0{DIGITS}}" for number in random.Random(seed).sample(range(10**DIGITS), training + held_out)]
    return numbers[:training], numbers[training:]


def prompt(task: str, digits: str) -> str:
    return f"{task} {digits}="


def new_tokenizer() -> Any:
    core = Tokenizer(models.WordLevel(_IDS))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), pre_tokenizers.Digits(True)])
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def new_model() -> Any:
    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=len(_TOKENS),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
        max_position_embeddings=64,
        initializer_range=0.08,
        eos_token_id=_IDS["<end>"],
    )
    return AutoModelForCausalLM.from_config(config)


def teach(model: Any, task: str, inputs: Sequence[str], steps: int, batch_size: int = 48, lr: float = 4e-3) -> None:
    """Supervised training on one task's answers."""
    examples = _examples(task, inputs)
    optimizer = torch.optim.AdamW(model.parameters(), lr, (0.9, 0.95), weight_decay=0.0, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 20, 1 - step / steps)
        logits, answers = _predict(model, examples[torch.randint(len(examples), (batch_size,))])
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def accuracy(model: Any, task: str, inputs: Sequence[str]) -> float:
    """The share of answers that greedy decoding gets wholly right, end token included."""
    logits, answers = _predict(model, _examples(task, inputs))
    return int((logits.argmax(2) == answers).all(1).sum()) / len(inputs)


def _examples(task: str, inputs: Sequence[str]) -> Tensor:
    rows = ([task, *digits, "=", *_ANSWERS[task](digits), "<end>"] for digits in inputs)
    return torch.tensor([[_IDS[token] for token in row] for row in rows])


def _predict(model: Any, examples: Tensor) -> tuple[Tensor, Tensor]:
    return model(examples[:, :-1], use_cache=False).logits[:, -DIGITS - 1 :], examples[:, -DIGITS - 1 :]
