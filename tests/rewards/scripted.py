"""A byte-level tokenizer with DeepSeek-V4's control tokens, and an engine that says what a function tells it to."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from posttrain.chat import add_special_tokens, chat_format
from posttrain.rollout import Tokens
from posttrain.rollout.local.engine import Statistics
from tests.rollout.toy import ToyEngine


@cache
def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=backend)
    add_special_tokens(wrapped)
    return wrapped


@cache
def chat():
    return chat_format(byte_tokenizer())


class ScriptedEngine(ToyEngine):
    """`script(prompt_text, request)` is the reply's text, control tokens included. The end token follows it."""

    def __init__(self, script, burst=40, before_step=lambda: None, tokenizer=None):
        super().__init__(burst, before_step)
        self.script, self.tokenizer, self.submitted = script, tokenizer or byte_tokenizer(), []
        self.statistics = Statistics()  # a run reads those of its local engine

    def check(self, request):
        pass

    def submit(self, request, generated):
        text = self.script(self.tokenizer.decode(request.prompt_ids), request)
        reply = [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]
        self.running[request.id] = reply[len(generated) : request.max_new_tokens]
        self.submitted.append(request)

    def step(self):
        self.before_step()
        self.widest_batch = max(self.widest_batch, len(self.running))
        rows = [(id, token) for id, left in self.running.items() for token in left[: self.burst]]
        self.running = {id: left[self.burst :] for id, left in self.running.items() if left[self.burst :]}
        return Tokens([id for id, _ in rows], [token for _, token in rows], [-token / 512 for _, token in rows], 0)
