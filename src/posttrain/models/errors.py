"""Libraries' failures to load something, as one clear line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def explained(what: str, source: str | Path, *also: type[Exception]) -> Iterator[None]:
    """Turn an OSError, a ValueError or any of `also` into a ValueError that names the source."""
    kinds: tuple[type[Exception], ...] = (OSError, ValueError, *also)
    try:
        yield
    except kinds as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        if isinstance(error, FileNotFoundError | KeyError):
            reason = f"not found: {reason}"
        raise ValueError(f"cannot load {what} from {source}: {reason}") from error
