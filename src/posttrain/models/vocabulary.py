"""Checks that a student and its teachers mean the same by every token id."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from posttrain.models.description import Description


class SharedVocabulary(NamedTuple):
    size: int  # rows of a head from here on are padding
    end_ids: set[int]  # of every teacher
    closing_ids: dict[str, int | None]  # by teacher: the one that its tokenizer ends a text with
    chat_templates: dict[str, Any]  # by teacher, for those that have one


def share_vocabulary(tokenizer: Any, teachers: Mapping[str, Description]) -> SharedVocabulary:
    """Compare each teacher's tokenizer with the student's, token by token."""
    ours = {index: token for token, index in tokenizer.get_vocab().items()}
    end_ids, closing_ids, templates = set(), {}, {}
    for name, teacher in teachers.items():
        other = teacher.load_tokenizer()
        theirs = {index: token for token, index in other.get_vocab().items()}
        if ours != theirs:
            index = min(index for index in ours.keys() | theirs.keys() if ours.get(index) != theirs.get(index))
            left, right = (repr(side[index]) if index in side else "unused" for side in (ours, theirs))
            raise ValueError(
                f"teacher {name!r} has another vocabulary than the student: "
                f"id {index} is {left} for the student and {right} for the teacher"
            )
        end_ids |= teacher.end_ids(other)
        closing_ids[name] = other.eos_token_id
        if other.chat_template:
            templates[name] = other.chat_template

    # Some tokenizers end in added tokens, such as an image marker, that the text model has no row for.
    size = max(ours) + 1
    rows = min(teacher.config.get_text_config().vocab_size for teacher in teachers.values())
    if all(index in tokenizer.added_tokens_decoder for index in range(rows, size)):
        size = min(size, rows)
    return SharedVocabulary(size, end_ids, closing_ids, templates)
