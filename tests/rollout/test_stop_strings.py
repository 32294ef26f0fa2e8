import random
from itertools import islice

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from posttrain.rollout import Request, RolloutClient
from posttrain.rollout.dispatch import StopStrings
from tests.hub import BASE, download
from tests.rollout.toy import ToyEngine, unbroken


def sentencepiece_like():
    """It strips a leading space, and spells unknown characters in bytes."""
    pieces = [*"▁abcdefghijklmno", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def first_match(tokenizer, prompt_ids, token_ids, string):
    matcher = StopStrings(Request("a", prompt_ids, stop_strings=[string]), [], tokenizer)
    return next((place for place, token in enumerate(token_ids) if matcher.completed_by(token)), None)


@pytest.mark.parametrize("burst", [1, 4])
def test_a_stop_string_ends_the_rollout_wherever_it_is_cut(tmp_path, burst):
    tokenizer, (tokens, _) = sentencepiece_like(), unbroken(Request("a", [1], 30))
    request = Request("a", [1], 30, stop_strings=[tokenizer.decode([1, *tokens[6:10]])[1:], "never"])
    for cut in range(10):
        with RolloutClient(ToyEngine(burst, with_fields=True), tmp_path / str(cut), tokenizer=tokenizer) as client:
            list(islice(client.stream([request]), cut))
        engine = ToyEngine(burst, with_fields=True)
        with RolloutClient(engine, tmp_path / str(cut), tokenizer=tokenizer) as client:
            (rollout,) = client.generate([request])
            assert not engine.running
        assert (rollout.token_ids, rollout.finish_reason) == (tokens[:10], "stop")
        assert rollout.fields["experts"][:, 0].tolist() == tokens[:10]


def test_leading_spaces_and_byte_tokens_count_and_the_prompt_does_not():
    tokenizer = sentencepiece_like()

    def match(prompt, completion, string):
        return first_match(tokenizer, tokenizer.encode(prompt).ids, tokenizer.encode(completion).ids, string)

    assert match("a", "▁b", " b") == 1
    assert match("ab", "cab", "ab") == 2
    assert match("a", "bcd", "abc") is None
    assert match("日本", "語😀語のa", "の") == 12
    assert match("😀", "😀😀。", "。") == 10


@pytest.mark.download
def test_matches_agree_with_decoding_the_whole_completion():
    tokenizer, rng = AutoTokenizer.from_pretrained(download(BASE)), random.Random(0)
    text = "So x = 4.\n\nQ: 日本語で😀と書く?  Oui, très bien.<|im_end|>\n</answer>"
    prompt_ids, token_ids = tokenizer.encode("Q: So?\n"), tokenizer.encode(text)
    texts = [tokenizer.decode(token_ids[: place + 1]) for place in range(len(token_ids))]
    for _ in range(100):
        string = text[rng.randrange(len(text)) :][: rng.randint(1, 9)]
        expected = next(place for place, so_far in enumerate(texts) if string in so_far)
        assert first_match(tokenizer, prompt_ids, token_ids, string) == expected
