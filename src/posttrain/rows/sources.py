"""Finds the rows that a source names: files, folders, globs, URLs, hub data sets, or rows in memory."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from posttrain.rows.tables import File, Placed, count_rows, file_kind, read_file, read_table

_NAMED = re.compile(r"([^=/\\:]+)=(.+)", re.DOTALL)
_SLICED = re.compile(r"(.+)\[(\d*):(\d*)\]")
_HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?:@([^:]+))?")
# A URL's user and password, which may hold a slash or an @, and its query, which may be a signature.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/:@]*:(?!\d+/)[^@]*)?[^/?]*@|\?.*")
_MAIN_CONFIGS = ("default", "main", "all")
_MOST_CONFIGS = 10  # that are read together unasked. MATH's subjects are seven, and Wikipedia's languages hundreds
_TRAINING_SPLITS = ("train_sft", "train")
_HELD_OUT_SPLITS = ("validation", "test_sft", "test")


@dataclass(frozen=True)
class Source:
    """Its rows are those of `table`, or else of `files`. A table's files are where `datasets` keeps it."""

    name: str  # the one that it was given, or else `where`
    where: str  # as it was written
    is_named: bool = False
    hub_name: str | None = None
    choice: str = ""  # the config and the split that it came to
    files: tuple[File, ...] = ()
    table: Iterable[Any] | None = None
    prefix: str = ""  # of the places of a table's rows
    start: int = 0
    stop: int | None = None

    def read(self, columns: Sequence[str]) -> Placed:
        """The header of a CSV file must have one of `columns`."""
        if self.table is None:
            rows: Placed = chain.from_iterable(read_file(file, columns) for file in self.files)
        else:
            rows = read_table(self.prefix, self.table)
        return islice(rows, self.start, self.stop)

    def count(self) -> int | None:
        """About how many rows it has, if that is quick to tell."""
        if self.table is None:
            counts = list(map(count_rows, self.files))
            total = None if None in counts else sum(filter(None, counts))
        else:
            total = len(self.table) if isinstance(self.table, Sized) else None
        return total and len(range(total)[self.start : self.stop])

    def digest(self) -> str | None:
        """Of its content and its places. None for rows that cannot be read twice, or that have no JSON form."""
        about = self.prefix, self.start, self.stop, getattr(self.table, "_fingerprint", "")
        digest = hashlib.sha256(repr(about).encode())
        for file in self.files:
            with file.path.open("rb") as stream:
                content = hashlib.file_digest(stream, "sha256").digest()
            digest.update(os.fsencode(file.label) + content)
        if not self.files:
            if not isinstance(self.table, Sized):
                return None
            try:
                for row in self.table or ():
                    digest.update(json.dumps(row).encode())
            except (TypeError, ValueError, RecursionError):
                return None
        return digest.hexdigest()[:32]


def find_sources(given: Any, held_out: bool = False) -> list[Source]:
    """From one source, a list of them, or a dict of them by name. Those of one name come next to each other.

    `held_out` says which split to take of a data set whose split is not given.
    """
    if isinstance(given, Mapping) and not _has_splits(given):
        sources = [_with_name(_source(inner, held_out, f"{name}, "), str(name)) for name, inner in given.items()]
    elif isinstance(given, list | tuple) and given and _is_source(given[0]):
        sources = [_source(inner, held_out, f"source {number}, ") for number, inner in enumerate(given, 1)]
    else:
        sources = [_source(given, held_out, "")]
    if not sources:
        raise ValueError("there are no sources")
    names = [source.name for source in sources]
    return sorted(sources, key=lambda source: names.index(source.name))


def _is_source(value: Any) -> bool:
    """Rather than a row."""
    return isinstance(value, str | os.PathLike | list) or hasattr(value, "features") or _has_splits(value)


def _has_splits(value: Any) -> bool:
    return type(value).__name__ in ("DatasetDict", "IterableDatasetDict")


def _with_name(source: Source, name: str) -> Source:
    return replace(source, name=name, is_named=True)


def _source(given: Any, held_out: bool, prefix: str) -> Source:
    if isinstance(given, str | os.PathLike):
        text = os.fspath(given)
        with _explained(_shown(text)):
            return _written_source(text, held_out)
    if _has_splits(given):
        given = given[_split(list(given), None, held_out)]
    if not isinstance(given, Iterable) or isinstance(given, Mapping):
        raise ValueError(f"a source is a file, a folder, a glob, a hub name or a list of rows; got {given!r:.80}")
    return Source("rows", "rows", files=_stored_files(given), table=given, prefix=prefix)


def _stored_files(table: Any) -> tuple[File, ...]:
    """Those that hold a `datasets` table, unless a function changes its rows as they are read."""
    if getattr(table, "format", {}).get("type") == "custom":
        return ()
    return tuple(File("", Path(stored["filename"])) for stored in getattr(table, "cache_files", ()))


def _written_source(text: str, held_out: bool) -> Source:
    """[NAME=]WHERE[:CONFIG][:SPLIT][[START:STOP]]. A path that exists is taken as it is, whatever signs it has."""
    if not _is_path(text) and (sliced := _SLICED.fullmatch(text)):
        start, stop = int(sliced[2] or 0), int(sliced[3]) if sliced[3] else None
        source = _written_source(sliced[1], held_out)
        where = f"{source.where}[{sliced[2]}:{sliced[3]}]"
        return replace(source, name=source.name if source.is_named else where, where=where, start=start, stop=stop)
    if (named := _NAMED.fullmatch(text)) and not (_is_path(_where_and_words(text)[0]) or _matches(text)):
        return _with_name(_written_source(named[2], held_out), named[1])
    return _located(Source(_shown(text), _shown(text)), text, held_out)


def _where_and_words(text: str) -> list[str]:
    """The words are a config and a split. A path's own colons stay in it."""
    readings = (text.rsplit(":", count) for count in range(3))
    return next((parts for parts in readings if _is_path(parts[0])), text.split(":"))


def _shown(text: str) -> str:
    return _CREDENTIALS.sub("", text) if "://" in text else text


def _located(source: Source, text: str, held_out: bool) -> Source:
    if "://" in text:
        return replace(source, files=_downloaded(text))
    where, *words = _where_and_words(text)
    path = Path(where).expanduser()
    if len(words) > 2 or not all([where, *words]):
        raise ValueError("expected a file, a glob, or a folder or hub name with at most :CONFIG:SPLIT after it")
    if path.is_dir():
        return _folder(source, path, words, held_out)
    if path.exists() and not words:
        return replace(source, files=_files([path]))
    if matched := _matches(text):
        return replace(source, files=_files(path for path in matched if file_kind(path.name)) or _files(matched))
    if path.exists():
        raise ValueError("a file has no configs or splits")
    if not (hub := _HUB_NAME.fullmatch(where)) or file_kind(where) or path.parent.is_dir():
        raise ValueError("no file matches it" if glob.escape(text) != text else "no such file or folder")
    import datasets

    builders, split = _builders(hub[1], words, revision=hub[2])
    configs = {
        builder.config.name: datasets.load_dataset(hub[1], builder.config.name, revision=hub[2]) for builder in builders
    }
    return _table(replace(source, hub_name=hub[1]), configs, where, split, held_out)


def _is_path(text: str) -> bool:
    """pathlib would raise for a name that is too long, as a signed URL may be."""
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def _matches(pattern: str) -> list[Path]:
    """Brackets stand for themselves in the folders that exist, and wherever that gives a match."""
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111
    root = next(filter(os.path.isdir, path.parents), Path())
    rest = os.path.relpath(path, root)
    find = partial(glob.glob, root_dir=root, recursive=True)
    paths = (root / name for name in find(rest.replace("[", "[[]")) or find(rest))
    return sorted(path for path in paths if path.is_file())


def _files(paths: Iterable[Path]) -> tuple[File, ...]:
    return tuple(File(str(path), path) for path in paths)


def _downloaded(url: str) -> tuple[File, ...]:
    import datasets

    urls = [url] if url.startswith("http") else sorted(datasets.data_files.resolve_pattern(url, base_path=""))
    paths = datasets.DownloadManager().download(urls)
    return tuple(File(_shown(url), Path(path)) for url, path in zip(urls, paths, strict=True))


def _folder(source: Source, folder: Path, words: Sequence[str], held_out: bool) -> Source:
    """`datasets` says which files make up which split. We read them, so that an error can name its line."""
    import datasets

    root, card = str(folder.resolve()), folder / "README.md"
    if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        builders, split = _builders(root, words)
        configs = {builder.config.name: builder.config.data_files for builder in builders}
    elif words and words[0] not in _TRAINING_SPLITS + _HELD_OUT_SPLITS and (folder / words[0]).is_dir():
        inner = _folder(source, folder / words[0], words[1:], held_out)
        return replace(inner, choice=", ".join(filter(None, [words[0], inner.choice])))
    elif len(words) > 1:
        raise ValueError(f"the folder has no config or subfolder {words[0]!r}")
    else:
        split = words[0] if words else None
        if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
            stored = datasets.load_from_disk(root)
            tables = stored if _has_splits(stored) else {"train": stored}
            return _table(source, {"default": tables}, str(folder), split, held_out)
        configs = {"default": _splits_by_file_name(root, split)}
    parts, choice = _chosen(configs, split, held_out)
    paths = sorted(folder / os.path.relpath(path, root) for part in parts for path in part)
    return replace(source, files=_files(paths), choice=choice)


def _splits_by_file_name(root: str, wanted: str | None) -> dict[str, list[str]]:
    """Files whose names speak of no split are for training, unless others are named for that."""
    from datasets.data_files import get_data_patterns, resolve_pattern

    def found(patterns: Iterable[str]) -> list[str]:
        paths: set[str] = set()
        for pattern in patterns:
            with suppress(FileNotFoundError):
                paths.update(filter(file_kind, resolve_pattern(pattern, glob.escape(root))))
        return sorted(paths)

    if not (everything := found(["**"])):
        raise ValueError("the folder has no .jsonl, .json, .csv, .tsv, .parquet or .arrow files")
    named = {str(split): found(patterns) for split, patterns in get_data_patterns(glob.escape(root)).items()}
    for split in {"train_sft", "test_sft", wanted or ""} - {"", *named}:  # to `datasets`, train_gen.jsonl is train
        named[split] = [path for path in everything if re.search(rf"/{re.escape(split)}[-./]", path.removeprefix(root))]
    splits = {split: paths for split, paths in named.items() if paths}
    others = sorted(set(everything).difference(*splits.values()))
    return splits | {"train": others} if others and splits.keys().isdisjoint(_TRAINING_SPLITS) else splits


def _builders(path: str, words: Sequence[str], revision: str | None = None) -> tuple[list[Any], str | None]:
    """For the config that the words name, or the main one, or else for all; and the split that they name."""
    import datasets

    load = partial(datasets.load_dataset_builder, path, revision=revision)
    config, split = [*words, None, None][:2]
    try:
        return [load(config)], split
    except ValueError:  # it has no such config, or no default
        if config not in (None, "all"):
            if split:
                raise
            return _builders(path, [], revision)[0], config
    configs = datasets.get_dataset_config_names(path, revision=revision)
    if config is None and (main := [name for name in _MAIN_CONFIGS if name in configs]):
        return [load(main[0])], split
    if config is None and len(configs) > _MOST_CONFIGS:
        raise ValueError(f"add :CONFIG to the name, with all or one of {', '.join(configs)}")
    return list(map(load, configs)), split


def _table(source: Source, configs: Mapping[str, Any], where: str, split: str | None, held_out: bool) -> Source:
    import datasets

    tables, choice = _chosen(configs, split, held_out)
    table = datasets.concatenate_datasets(tables) if len(tables) > 1 else tables[0]
    prefix = f"{where} ({choice}), " if choice else f"{where}, "
    return replace(source, files=_stored_files(table), table=table, choice=choice, prefix=prefix)


def _chosen(configs: Mapping[str, Mapping[str, Any]], wanted: str | None, held_out: bool) -> tuple[list[Any], str]:
    """One split of each config that has it, and a few words on that choice."""
    names = list(dict.fromkeys(name for splits in configs.values() for name in splits))
    split = _split(names, wanted, held_out)
    parts = {config: splits[split] for config, splits in configs.items() if split in splits}
    words = [f"config {' + '.join(parts)}"] if list(parts) != ["default"] else []
    words += [f"split {split}"] if names != ["train"] else []
    return list(parts.values()), ", ".join(words)


def _split(splits: Sequence[str], wanted: str | None, held_out: bool) -> str:
    usual = [split for split in (_HELD_OUT_SPLITS if held_out else _TRAINING_SPLITS) if split in splits]
    if wanted in splits or (wanted is None and (usual or len(splits) == 1)):
        return str(wanted or (usual or splits)[0])
    problem = "add :SPLIT to the name" if wanted is None else f"it has no config or split {wanted!r}"
    raise ValueError(f"{problem}; its splits are {', '.join(splits)}")


@contextmanager
def _explained(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client and every storage library have errors of their own
        cause = f" ({error.__cause__})" if type(error).__name__ == "DatasetGenerationError" else ""
        words = map(_shown, f"{error}{cause}".split())
        raise ValueError(f"{where}: {' '.join(words) or type(error).__name__}") from error
