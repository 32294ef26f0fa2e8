"""A run's models and rows, read and checked before any weights are loaded."""

import datetime
import hashlib
import itertools
import json
import multiprocessing
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils import data

from posttrain.chat import DeepSeekFormat, Prose, add_special_tokens, chat_format, check_answers, writes_date
from posttrain.chat.interface import check_text_prompt
from posttrain.data import Sample
from posttrain.models.loading.spec import ModelSpec, share_vocabulary, student_spec
from posttrain.rows import cells
from posttrain.rows.tables import read_rows
from posttrain.training.config import Rows, TrainingConfig
from posttrain.training.distributed import World, first_value
from posttrain.training.metrics import check_tracker, say
from posttrain.training.run_folder import RECORD, read_record

_ROWS_PER_NOTICE = 50_000
_ROWS_WITHOUT_WORKERS = 4096  # so few are done before processes would have paid off
_ROWS_PER_CHUNK = 256
_MOST_WORKERS = 32  # more would wait for the one process that reads

T = TypeVar("T")  # a row as tokens, with its `place` and the `longest` that one micro-batch must hold of it


class Dataset(Generic[T]):
    """`items` holds the `training_count` that train, and after them the held-out ones.

    `teachers` are the frozen models that score the student's tokens. A run resumes only with the same `settings`.
    """

    def __init__(self, config: TrainingConfig, teachers: Mapping[str, str | Path]) -> None:
        check_tracker(config.report_to)
        self.config, self.student = config, student_spec(config.student)
        self.teachers = {name: ModelSpec(source) for name, source in teachers.items()}
        self.tokenizer = self.student.load_tokenizer()
        self.vocabulary = share_vocabulary(self.tokenizer, self.teachers or {"student": self.student})
        if (head_rows := self.student.config.get_text_config().vocab_size) < self.vocabulary.size:
            raise ValueError(f"the student has a head of {head_rows} rows for a vocabulary of {self.vocabulary.size}")
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = next(iter(self.vocabulary.chat_templates.values()), None)
        prose = None if config.chat_prose is None else Prose.load(config.chat_prose)
        is_dated = writes_date(f"{self.tokenizer.chat_template}{config.chat_template_args}")
        self.date = first_date(config.out) if is_dated else None
        self.chat = chat_format(
            self.tokenizer,
            config.chat_format,
            prose=prose,
            template_arguments=config.chat_template_args,
            date=self.date,
            read_file=self._student_file,
        )
        if prose is not None and isinstance(self.chat, DeepSeekFormat):
            add_special_tokens(self.tokenizer, prose=prose)  # it has them all; this saves the prose with the model
        # A base model's own end token is often not the one that ends a turn in its template.
        self.end_ids = sorted(self.vocabulary.end_ids | self.student.end_ids(self.tokenizer) | {*self.chat.stop_ids})
        self.items: list[T] = []
        self.training_count = 0
        # Models and rows count by their content, so they may move between starts.
        self.settings: dict[str, Any] = {"student": self.student.content_digest()}
        if self.teachers:
            self.settings["teachers"] = {name: teacher.content_digest() for name, teacher in self.teachers.items()}

    @property
    def held_out(self) -> range:
        return range(self.training_count, len(self.items))

    def shuffled(self, start: int, count: int) -> list[tuple[str, int]]:
        """A fresh id and an item's number for `count` places from `start` on, in epochs of ever new order.

        The ids sort in this order.
        """
        size, seed = self.training_count, self.config.seed
        places = range(start, start + count)
        numbers = {place: _epoch_order(size, seed, place // size)[place % size] for place in places}
        return [(f"{place:012}-seed{seed}-prompt{number}", number) for place, number in numbers.items()]

    def completed(self, config: Any) -> Any:
        """With the settings that it leaves open filled in."""
        return config

    def longest_samples(self) -> tuple[int, float]:
        """The most tokens in any sample, and the mean of a step's if it drew the longest training items."""
        lengths = [item.longest for item in self.items]  # type: ignore[attr-defined]
        count = self.config.batch_size // getattr(self.config, "group_size", 1)
        return max(lengths), float(np.mean(sorted(lengths[: self.training_count])[-count:]))

    def fit_replies(self, device_type: str, fits: Callable[[], bool]) -> None:
        """Where the length of replies is left open, choose the most for which `fits()`."""

    def largest(self, fact: str) -> int:
        """Of a number that each item has."""
        if fact == "teachers":
            return max(len(getattr(item, "teachers", ())) for item in self.items)
        return any(getattr(item, "completion", None) is None for item in self.items[: self.training_count])

    def record_rows(self, setting: str, content: Callable[[T], list[Any]]) -> None:
        """Put a digest of the training items into `settings`. `content` gives what counts of one, as JSON."""
        digest = hashlib.sha256()
        for item in self.items[: self.training_count]:
            digest.update(json.dumps(content(item), sort_keys=True, default=str).encode())
        self.settings[setting] = f"{self.training_count} rows with digest {digest.hexdigest()[:16]}"

    def checked(self, ids: Sequence[int]) -> np.ndarray:
        if not ids:
            raise ValueError("the text has no tokens")
        if max(ids) >= self.vocabulary.size:
            raise ValueError(f"the text has token id {max(ids)}, but the models have {self.vocabulary.size} tokens")
        return np.array(ids, np.int32)

    def limits(self, effort: str | None) -> dict[str, int]:
        """What bounds a whole sample of this effort, by its name in an error."""
        limits = {"the context of the student": context} if (context := self.student.context_length) else {}
        return limits if effort is None else limits | {f"the window of effort {effort!r}": self.config.window(effort)}

    def _student_file(self, name: str) -> bytes | None:
        return next(filter(None, (checkpoint.read_bytes(name) for checkpoint in self.student.checkpoints)), None)


def first_date(out: str | Path) -> datetime.date:
    """What a chat template writes as today. It is the day of the run's first start, so that the run can resume."""
    if (record := read_record(Path(out).expanduser())) is None:
        return datetime.date.fromisoformat(first_value(f"posttrain/date/{out}", datetime.date.today().isoformat()))
    if "date" in record["choices"]:
        return datetime.date.fromisoformat(record["choices"]["date"])
    # A run without a date could only be started again on its first day, so its record was last written on that day.
    return datetime.date.fromtimestamp(Path(out, RECORD).expanduser().stat().st_mtime)


@lru_cache(maxsize=2)  # or every step would shuffle all the rows again
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(count), count)


class Example(NamedTuple):
    """Token ids and a loss mask for each of a row's completions."""

    place: str
    sequences: tuple[tuple[np.ndarray, np.ndarray], ...]

    @property
    def longest(self) -> int:
        return sum(len(ids) for ids, _ in self.sequences)

    def digests(self) -> list[str]:
        return [hashlib.sha256(ids.tobytes() + mask.tobytes()).hexdigest() for ids, mask in self.sequences]

    def samples(self, id: str, number: int) -> list[Sample]:
        """Several are one group, and their metadata gives the index of their `completion`."""
        group, samples = id if len(self.sequences) > 1 else None, []
        for index, sequence in enumerate(self.sequences):
            ids, mask = map(torch.from_numpy, sequence)
            metadata = {"number": number, "completion": index}
            samples.append(Sample(f"{id}-{index}" if group else id, ids, mask, group=group, metadata=metadata))
        return samples


class Examples(Dataset[Example]):
    overlong = 0  # sequences that were skipped or truncated

    def samples(self, step: int, world: World) -> list[Sample]:
        """This rank's share of the `batch_size` samples of the step that follows `step`."""
        count = max(1, self.config.batch_size // len(self.items[0].sequences))
        chosen = self.shuffled(step * count, count)[world.rank :: world.size]
        return [sample for id, number in chosen for sample in self.items[number].samples(id, number)]

    def held_out_samples(self, world: World) -> list[Sample]:
        """This rank's share."""
        numbers = self.held_out[world.rank :: world.size]
        return [sample for number in numbers for sample in self.items[number].samples(str(number), number)]


def read_examples(
    config: TrainingConfig,
    rows: Rows,
    eval_rows: Rows | None = None,
    *,
    teachers: Mapping[str, str | Path] | None = None,
    completions: Sequence[str] = ("completion",),
    max_length: int | None = None,
    overlong: Literal["refuse", "skip", "truncate"] = "refuse",
) -> Examples:
    """Conversations, or prompts with a completion in each of the columns `completions`.

    A conversation gives several examples where its format drops earlier reasoning.
    """
    dataset = Examples(config, teachers or {})
    columns = ["prompt"] if len(completions) > 1 else ["messages", "conversations", "prompt"]
    encode = partial(_examples, dataset, completions, max_length, overlong)
    for source in (rows,) if eval_rows is None else (rows, eval_rows):
        count, before = 0, len(dataset.items)
        for count, (examples, too_long) in enumerate(_parallel_map(encode, read_rows(source, *columns)), 1):
            dataset.items += examples
            dataset.overlong += too_long
            if count % _ROWS_PER_NOTICE == 0 and os.environ.get("RANK", "0") == "0":
                say(f"tokenized {count:,} conversations")
        if len(dataset.items) == before:
            where = f"{source}: " if isinstance(source, str | os.PathLike) else ""
            raise ValueError(where + ("every conversation is too long" if count else "there are no conversations"))
        dataset.training_count = dataset.training_count or len(dataset.items)
    dataset.record_rows("data", Example.digests)
    return dataset


def _examples(
    dataset: Examples, completions: Sequence[str], max_length: int | None, overlong: str, placed: tuple[str, Any]
) -> tuple[list[Example], int]:
    """A row's examples, and how many of its sequences were too long."""
    place, row = placed
    with cells.at_place(place):
        effort = cells.effort_of(row, dataset.config.effort)
        columns = [_sequences(dataset, row, column, len(completions) == 1, effort) for column in completions]
        if len(set(map(len, columns))) > 1:
            raise ValueError(f"{' and '.join(completions)} must have as many replies")
        limits = dataset.limits(effort) | ({"max_length": max_length} if max_length else {})
        contexts = {f"the context of {name!r}": teacher.context_length for name, teacher in dataset.teachers.items()}
        limits |= {name: context for name, context in contexts.items() if context}
        lengths = [len(ids) for sequences in columns for ids, _ in sequences]
        longest = max(lengths)
        name, limit = min(limits.items(), key=lambda item: item[1], default=("", longest))
        if longest > limit and overlong == "refuse":
            raise ValueError(f"{longest} tokens do not fit {name} ({limit} tokens); set overlong to skip or truncate")
        examples = [
            Example(place, tuple((dataset.checked(ids[:limit]), np.array(mask[:limit], bool)) for ids, mask in group))
            for group in zip(*columns, strict=True)
            if all((len(ids) <= limit or overlong == "truncate") and any(mask[:limit]) for ids, mask in group)
        ]
        if not examples and longest <= limit:
            raise ValueError("there is no reply of the assistant's to train on")
        return examples, sum(length > limit for length in lengths)


def _sequences(
    dataset: Examples, row: Mapping[str, Any], column: str, takes_conversations: bool, effort: str | None
) -> list[Any]:
    if takes_conversations and ("messages" in row or "conversations" in row):
        messages = cells.text_or_messages(row.get("messages", row.get("conversations")), "conversation")
        if isinstance(messages, str):
            raise ValueError("the conversation is not a JSON list of messages")
    elif column not in row:
        raise ValueError(f"a prompt needs a {column}")
    else:
        prompt, completion = (cells.text_or_messages(row[name], name) for name in ("prompt", column))
        if isinstance(prompt, str) and isinstance(completion, str):
            check_text_prompt(cells.tools_of(row))
            prompt = cells.with_system_column(row, prompt)
            return [dataset.chat.text_sequence(prompt, completion, dataset.tokenizer.eos_token_id)]
        messages = cells.with_completion(cells.as_messages("user", prompt), completion)
    if effort != "none":
        check_answers(messages)
    return dataset.chat.sequences(cells.with_system_column(row, messages), cells.tools_of(row), effort)


def _parallel_map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """In order, on this rank's share of the cores, reading only a little ahead. A ValueError arrives as it was."""
    items = iter(items)
    yield from map(function, itertools.islice(items, _ROWS_WITHOUT_WORKERS))
    if (workers := _workers()) < 2:
        yield from map(function, items)
    elif first := list(itertools.islice(items, _ROWS_PER_CHUNK)):
        chunks = itertools.chain([first], iter(lambda: list(itertools.islice(items, _ROWS_PER_CHUNK)), []))
        # Unlike a pool's, a DataLoader's workers end when their parent is killed. Forking spares users a main guard.
        for results in data.DataLoader(
            _Applied(function),
            batch_size=None,
            sampler=chunks,
            num_workers=workers,
            collate_fn=lambda results: results,
            multiprocessing_context="fork",
            generator=torch.Generator(),
        ):
            if isinstance(results, ValueError):
                raise results
            yield from results


class _Applied(data.Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, chunk: list[Any]) -> list[Any] | ValueError:
        try:
            return list(map(self._function, chunk))
        except ValueError as error:  # the loader would put a traceback into its message
            return ValueError(str(error))


def _workers() -> int:
    if multiprocessing.current_process().daemon or not hasattr(os, "sched_getaffinity"):
        return 1
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
