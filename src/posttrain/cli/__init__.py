"""The `posttrain` command. Nothing here loads torch before a command needs it."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro

from posttrain import recipes
from posttrain.cli.distill import DistillFlags, run_distill, with_config_file

Folder = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]


def _demo(out: Annotated[Path, tyro.conf.arg(metavar="DIR")], seed: int = 0) -> None:
    """Train three tiny specialists and merge them under QAT, offline, in a few minutes.

    Args:
        out: A folder for the models, results.json and the plot.
        seed: For the models' first weights and their data.
    """
    recipes.demo(out, seed)


def _report(folder: Folder) -> None:
    """Plot a run's metrics.

    Args:
        folder: The run's folder.
    """
    from posttrain.training.report import plot_run

    print(plot_run(folder))


def _wal(folder: Folder) -> None:
    """Show what a token log holds.

    Args:
        folder: The log's folder.
    """
    from posttrain.rollout import describe_wal

    print(describe_wal(folder))


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        flags = tyro.extras.subcommand_cli_from_dict(
            {"distill": DistillFlags, "demo": _demo, "report": _report, "wal": _wal},
            prog="posttrain",
            description="Post-training for language models.",
            args=with_config_file(list(sys.argv[1:] if arguments is None else arguments)),
            config=(tyro.conf.UseAppendAction, tyro.conf.DisallowNone),
        )
        if isinstance(flags, DistillFlags):
            run_distill(flags)
    except recipes.Stopped as stop:
        print(f"posttrain: {stop}", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit("posttrain: " + " ".join(str(error).splitlines()))
