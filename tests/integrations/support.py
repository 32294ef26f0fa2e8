"""Tiny trainers of each kind, and what their runs leave to compare."""

import random
import zlib
from dataclasses import dataclass, field

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from transformers import (
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from posttrain.integrations import use_fused_loss
from tests.tiny_models import VOCAB_SIZE, tiny_model

datasets, peft, trl = map(pytest.importorskip, ("datasets", "peft", "trl"))

KINDS = ("trainer", "sft", "grpo", "distillation", "gkd")
SMALL_WORKSPACE = 40_000  # about a dozen tokens


def tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCAB_SIZE))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", chat_template=template)


def rows(kind, count=16):
    chance = random.Random(0)

    def ids():
        return [chance.randrange(3, VOCAB_SIZE) for _ in range(chance.randint(2, 9))]

    def text(role):
        return {"role": role, "content": " ".join(f"w{index}" for index in ids())}

    def row():
        if kind in ("trainer", "sft"):
            prompt, reply = ids(), ids()
            return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}
        return {"messages": [text("user"), text("assistant")]} if kind == "gkd" else {"prompt": text("user")["content"]}

    return datasets.Dataset.from_list([row() for _ in range(count)])


def checksum(completions, **_):
    return [zlib.crc32(completion.encode()) % 3 for completion in completions]


@dataclass
class Case:
    kind: str
    settings: dict = field(default_factory=dict)  # of the trainer's config
    architecture: str = "llama"
    model: dict = field(default_factory=dict)
    lora: dict | None = None
    teacher: str = "llama"
    adjust: object = None  # changes the trainer before the call
    subclass: object = None  # makes a subclass of the trainer's class
    arguments: dict = field(default_factory=dict)  # of the trainer itself

    def build(self, folder):
        torch.manual_seed(0)
        random.seed(0)
        model = tiny_model(self.architecture, **self.model).train()
        model.generation_config.eos_token_id = 2
        if self.lora is not None:
            lora = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | self.lora
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
        settings = {
            "output_dir": folder,
            "max_steps": 2,
            "per_device_train_batch_size": 4,
            "per_device_eval_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "gradient_checkpointing": False,
            "bf16": False,
            "use_cpu": True,
            "optim": "sgd",
            "learning_rate": 0.05,
            "max_grad_norm": 100,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        arguments = {
            "processing_class": tokenizer(),
            "train_dataset": rows(self.kind),
            "eval_dataset": rows(self.kind, 4),
        }
        if self.kind in ("distillation", "gkd"):
            arguments["teacher_model"] = tiny_model(self.teacher, hidden_size=32)
        if self.kind == "trainer":
            kind, config = Trainer, TrainingArguments
            arguments["data_collator"] = DataCollatorForSeq2Seq(tokenizer())
        elif self.kind == "sft":
            kind, config = trl.SFTTrainer, trl.SFTConfig
        elif self.kind == "grpo":
            kind, config = trl.GRPOTrainer, trl.GRPOConfig
            settings |= {"num_generations": 4, "max_completion_length": 6}
            arguments["reward_funcs"] = checksum
        elif self.kind == "distillation":
            kind, config = trl.DistillationTrainer, trl.DistillationConfig
            settings |= {"max_completion_length": 6}
        else:
            from trl.experimental.gkd import GKDConfig, GKDTrainer

            kind, config = GKDTrainer, GKDConfig
            settings |= {"max_new_tokens": 6}
        kind = kind if self.subclass is None else self.subclass(kind)
        trainer = kind(model=model, args=config(**settings | self.settings), **arguments | self.arguments)
        trainer.remove_callback(PrinterCallback)
        if self.adjust is not None:
            self.adjust(trainer)
        return trainer


class _Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        self.steps.append(
            {
                name: grad.full_tensor() if isinstance(grad, DTensor) else grad.clone()
                for name, grad in gradients.items()
            }
        )


def run(trainer):
    """The gradients of every step, and all that was logged but times."""
    trainer.add_callback(gradients := _Gradients())
    trainer.train()
    trainer.evaluate()
    timings = ("time", "per_second")
    logs = [
        {name: value for name, value in row.items() if not name.endswith(timings)} for row in trainer.state.log_history
    ]
    return gradients.steps, logs


def assert_equals_stock(case, folder, tolerance=1e-4, workspace_bytes=SMALL_WORKSPACE):
    expected_steps, expected_logs = run(case.build(folder))
    trainer = case.build(folder)
    use_fused_loss(trainer, workspace_bytes=workspace_bytes)
    steps, logs = run(trainer)

    assert len(steps) == len(expected_steps) > 0
    for step, expected in zip(steps, expected_steps, strict=True):
        assert step.keys() == expected.keys()
        largest = max(grad.norm() for grad in expected.values())
        assert largest > 0
        for name, grad in expected.items():
            assert (step[name] - grad).norm() <= tolerance * (grad.norm() + 1e-3 * largest), name
    assert "eval_loss" in logs[-1]
    for row, expected in zip(logs, expected_logs, strict=True):
        assert row == pytest.approx(expected, rel=tolerance, abs=tolerance / 10, nan_ok=True)
