"""`posttrain samples`: a step's prompts and replies in a terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from posttrain.training.metrics import printable
from posttrain.training.replies import Reply, ReplyFile, read_replies, reply_files

_SHADES = ((2.0, "black on #ff8a65"), (0.5, "black on #ffcc80"), (0.1, "black on #fff3e0"))  # from this KL on
_EXPLAINED = 3


def print_samples(folder: Path, step: int | None = None) -> None:
    """By default of the newest step. For an evaluation's folder, all that it holds."""
    console = Console(highlight=False, soft_wrap=True)
    for file in _files(folder, step):
        prompt = None
        for reply in read_replies(file.path):
            for text in _shown(file, reply, reply.prompt != prompt):
                if console.is_terminal:
                    console.print(text)
                else:  # rich would turn tabs into spaces
                    print(text.plain)
            prompt = reply.prompt


def facts(reply: Reply) -> list[str]:
    """All that is known of a reply but its text, in a few words each."""
    found = [f"reward {reply.reward:.4g}"] if reply.reward is not None else []
    if len(reply.rewards) > 1:
        found += [f"{name} {value:.4g}" for name, value in reply.rewards.items() if value is not None]
    found += [f"advantage {reply.advantage:+.3g}"] if reply.advantage is not None else []
    found += [f"KL {reply.mean_kl:.3g} per token"] if reply.mean_kl is not None else []
    found += [f"teacher{'s' * (len(reply.teachers) > 1)} {', '.join(reply.teachers)}"] if reply.teachers else []
    found += [f"{reply.length} token{'s' * (reply.length != 1)}"] if reply.token_lengths else []
    return found + ["cut off"] * reply.truncated + [f"no reward: {reply.error}"] * bool(reply.error)


def _files(folder: Path, step: int | None) -> list[ReplyFile]:
    if not (files := reply_files(folder)):
        raise ValueError(f"{folder} holds no samples" if folder.is_dir() else f"there is no folder {folder}")
    if chosen := [file for file in files if file.step == (files[-1].step if step is None else step)]:
        return chosen
    steps = [file.step for file in files if file.step is not None]
    known = f"; it has steps {steps[0]} to {steps[-1]}" if steps else ""
    raise ValueError(f"{folder} holds no samples of step {step}{known}")


def _shown(file: ReplyFile, reply: Reply, with_prompt: bool) -> Iterator[Text]:
    if with_prompt:
        yield Text(printable(f"=== {file.title}: {reply.place or reply.id} ==="), "bold cyan")
        yield Text(printable(reply.prompt), "dim")
    yield Text(printable(f"--- reply: {', '.join(facts(reply))} ---"), "bold")
    text = Text()
    for span in reply.spans():
        shade = next((style for least, style in _SHADES if (span.kl or 0) >= least), None)
        text.append(printable(span.text), "dim" if span.is_given else shade)
    yield text
    for entry in sorted(reply.preferences, key=lambda entry: -(reply.kl[entry["position"]] or 0))[:_EXPLAINED]:
        position, own = entry["position"], [_choice(choice) for choice in entry["student"] if choice[2]]
        views = (f"{name} prefers {_choice(best)}" for name, (best, *_) in entry["teachers"].items())
        line = f"  KL {reply.kl[position] or 0:.2f} at token {position}, {''.join(own)}: {'; '.join(views)}"
        yield Text(printable(line), "cyan")
    yield Text()


def _choice(choice: Sequence[Any]) -> str:
    text, probability, _ = choice
    is_broken = set(text.strip()) == {"\N{REPLACEMENT CHARACTER}"}
    return f"{'part of a character' if is_broken else repr(text)} ({probability:.0%})"
