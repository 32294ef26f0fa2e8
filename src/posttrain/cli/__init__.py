"""The `posttrain` command. Nothing here loads torch before a command needs it."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro

from posttrain import recipes
from posttrain.cli.training import RECIPES, run_recipe, with_config_file

Folder = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]


def _demo(out: Annotated[Path, tyro.conf.arg(metavar="DIR")], seed: int = 0) -> None:
    """Train three tiny specialists and merge them under QAT, offline, in a few minutes.

    Args:
        out: A folder for the models, results.json and the plot.
        seed: For the models' first weights and their data.
    """
    recipes.demo(out, seed)


def _add_tokens(model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")], out: Folder) -> None:
    """Copy a model, with the control tokens of DeepSeek-V4's chat format added.

    Args:
        model: A hub name, a folder or an fsspec URL.
        out: A new folder for the copy.
    """
    print(f"the model is in {recipes.add_tokens(model, out)}")


def _report(folder: Folder) -> None:
    """Plot a run's metrics.

    Args:
        folder: The run's folder.
    """
    from posttrain.training.metrics import plot_run

    print(plot_run(folder))


def _wal(folder: Folder) -> None:
    """Show what a token log holds.

    Args:
        folder: The log's folder.
    """
    from posttrain.rollout import describe_wal

    print(describe_wal(folder))


def _sandbox() -> None:
    """Check the host, import images, and list, inspect or replay sandboxes."""


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if words[:1] == ["sandbox"]:  # it has commands of its own
            from posttrain.cli.sandbox import run_sandbox

            return run_sandbox(words[1:])
        if recipe := RECIPES.get(words[0] if words else ""):
            words[1:] = with_config_file(recipe.config_class, words[1:])
        flags = tyro.extras.subcommand_cli_from_dict(
            {**RECIPES, "demo": _demo, "add-tokens": _add_tokens, "report": _report, "wal": _wal, "sandbox": _sandbox},
            prog="posttrain",
            description="Post-training for language models.",
            args=words,
            config=(tyro.conf.UseAppendAction, tyro.conf.DisallowNone),
        )
        if recipe:
            run_recipe(flags)
    except recipes.Stopped as stop:
        print(f"posttrain: {stop}", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit("posttrain: " + " ".join(str(error).splitlines()))
