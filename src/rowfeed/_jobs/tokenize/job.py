"""`rowfeed.tokenize`: its arguments, its job, and the work of one task."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from rowfeed._datasets.job_output import Record
from rowfeed._errors import DataError, JobError, warn
from rowfeed._formats.text import check_encoding
from rowfeed._jobs.inputs import column_names
from rowfeed._jobs.job import Create, Job, Receipt, Result, Summary, Task
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.runner import run_job
from rowfeed._jobs.tokenize.sources import open_source
from rowfeed._jobs.tokenize.spans import Batch, Columns, Source, Span
from rowfeed._jobs.tokenize.writers import IDS_COLUMN, SUFFIXES, Tokenized, write_lists, write_megatron
from rowfeed._runtime.arguments import flag, one_of
from rowfeed._storage.listing import PathLike
from rowfeed._text.texts import Texts
from rowfeed._text.tokenizer import REFERENCE, Tokenizer, open_tokenizer

# Of the token files' layout, and of how the input is divided among them.
VERSION = 1
INVALID_UTF8 = ("error", "replace")


def tokenize(
    source: Any,
    output: PathLike,
    tokenizer: Any,
    *,
    column: str = "text",
    eos: bool = True,
    format: str = "megatron",
    keep: str | Sequence[str] | pa.Schema = (),
    eos_token: str | int | None = None,
    lines: bool = False,
    encoding: str | None = None,
    invalid_utf8: str = "error",
    backend: str | None = None,
    processes: int | None = None,
    worker_id: int = 0,
    num_workers: int = 1,
    engine: str = "local",
    ray_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: bool = True,
    filesystem: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Turn text into token files, in input order. Run it again to go on after a crash.

    The ids are those of Hugging Face's `tokenizers`, from the fastest library that agrees with it.

    Args:
        source: Parquet, JSON Lines or text files, as a file, folder, pattern or URL or a list of
            them; a ParquetDataset; or any iterable of strings or dicts.
        output: The folder to write.
        tokenizer: A Hub name, a folder, a tokenizer.json, or a `tokenizers` or `transformers` object.
        column: The column or key that holds the text.
        eos: End each document with the end token, unless the tokenizer does so itself.
        format: "megatron" for `.bin`/`.idx` pairs, or "parquet" for a list column `input_ids`.
        keep: Input columns to write beside `input_ids`: their names, or a schema to set their types too.
        eos_token: The end token or its id, in place of the tokenizer's own.
        lines: In text files, each line is a document, and not each file.
        encoding: For JSON Lines and text files. The default is UTF-8, and a byte order mark overrules it.
        invalid_utf8: "error" stops at a document that is not UTF-8. "replace" puts U+FFFD for its bad bytes.
        backend: "tokenizers", "gigatoken", "tokie" or "fastokens", to force that library.
        processes: Tasks at once; by default one for each core. On one machine they are threads.
        worker_id, num_workers: Share the job among processes that you start, on any machines.
        engine: "local", or "ray" for a cluster. `ray_options` go to each Ray task.
        overwrite: Delete the job's earlier work, and start over.
        progress: Show progress on standard error.
        filesystem, storage_options: As for ParquetDataset; for both input and output.

    Returns:
        A summary, with `complete`, `totals` of documents and tokens, and `details["backend"]`.
    """
    options = JobOptions(
        processes=processes,
        worker_id=worker_id,
        num_workers=num_workers,
        engine=engine,
        ray_options=ray_options,
        overwrite=overwrite,
        progress=progress,
        filesystem=filesystem,
        storage_options=storage_options,
    )
    settings = _Settings(
        one_of("format", format, list(SUFFIXES)), flag("eos", eos), one_of("invalid_utf8", invalid_utf8, INVALID_UTF8)
    )
    columns = _columns(column, keep, format)
    if eos_token is not None and not eos:
        raise ValueError("eos_token has no effect with eos=False. Leave out one of them.")
    opened = open_tokenizer(tokenizer, backend, eos_token=eos_token)
    if eos:
        opened.require_eos()
    documents = open_source(source, output, columns, flag("lines", lines), check_encoding(encoding), options)
    try:
        return run_job(_TokenizeJob(documents, opened, settings), output, options)
    finally:
        if documents.columns.ranges:
            documents.columns.ranges.close()


def _columns(column: Any, keep: Any, format: str) -> Columns:
    if not isinstance(column, str):
        raise TypeError(f"column must be a column's name, not {column!r}.")
    schema = keep.remove_metadata() if isinstance(keep, pa.Schema) else None
    names = column_names("keep", keep if schema is None else schema.names) if keep else []
    if names and format != "parquet":
        raise ValueError("Megatron's files hold only tokens. To keep columns, pass format='parquet'.")
    if IDS_COLUMN in names:
        raise ValueError(f"keep must not name {IDS_COLUMN!r}, which the output has already.")
    return Columns(column, tuple(names), schema if names else pa.schema([]))


@dataclass(frozen=True)
class _Settings:
    format: str
    eos: bool
    invalid_utf8: str


@dataclass(frozen=True)
class _Redo:
    """The payload of a task that is done again by the reference."""

    spans: Sequence[Span]
    disagreement: str


class _TokenizeJob(Job):
    kind = "tokenize"
    unit = "bytes"
    shown_counts = ("tokens",)
    on_threads = True

    def __init__(self, source: Source, tokenizer: Tokenizer, settings: _Settings) -> None:
        self._source, self._tokenizer = source, tokenizer
        self.suffixes = SUFFIXES[settings.format]
        self.inputs, self.total = source.identity, source.size
        self.inputs_are_pinned = source.stream is None
        # The back end and `invalid_utf8` are left out: they change no finished part, so a rerun may change them.
        self.settings = {
            "version": VERSION,
            "format": settings.format,
            "column": source.columns.text,
            "keep": {field.name: str(field.type) for field in source.columns.schema or ()},
            "tokenizer": tokenizer.digest,
            "vocab_size": tokenizer.vocab_size,
            "dtype": tokenizer.dtype.name if settings.format == "megatron" else "int32",
            "eos": settings.eos,
            "eos_id": tokenizer.eos_id if settings.eos else None,
        }
        self._work = _Work(tokenizer, settings, source.columns)
        self.worker = partial(_itself, self._work)

    def tasks(self) -> Iterable[Task]:
        return self._source.tasks()

    def cancel(self) -> None:
        self._work.cancelled = True

    def revisions(self, receipts: Sequence[Receipt]) -> Iterator[tuple[int, Task]]:
        """A back end that was wrong once may have been wrong where no sample looked, so all its parts are redone."""
        disagreement = _disagreement(receipts)
        suspect = {each.task: each for each in receipts if each.details.get("backend") != REFERENCE}
        if not disagreement or not suspect:
            return
        if not self._source.can_be_read_again:
            warn(
                f"{disagreement} That batch and all later ones came from tokenizers, but an iterator cannot be read "
                f"again for the {len(suspect):,} part(s) before. To be sure of them, run again with "
                "backend='tokenizers' and overwrite=True."
            )
            return
        warn(f"{disagreement} Its {len(suspect):,} part(s) are written again with tokenizers.")
        for number, task in enumerate(self.tasks()):
            if receipt := suspect.pop(number, None):
                if task.input != receipt.input:
                    break
                yield number, replace(task, payload=_Redo(task.payload, disagreement))
        else:
            if not suspect:
                return
        raise JobError("The source gave other documents when it was read again. Pass backend='tokenizers'.")

    def details(self, receipts: Sequence[Receipt]) -> Record:
        name = self._tokenizer.definition.name
        backends = sorted({str(each.details.get("backend")) for each in receipts}) or [self._tokenizer.backend]
        return {
            # A path would differ from machine to machine.
            "tokenizer_name": None if os.path.exists(os.path.expanduser(name)) else name,
            "backend": "+".join(backends),
            "disagreement": _disagreement(receipts),
        }


def _disagreement(receipts: Iterable[Receipt]) -> str | None:
    return next((str(found) for each in receipts if (found := each.details.get("disagreement"))), None)


def _itself(work: "_Work") -> "_Work":
    return work


@dataclass
class _Work:
    tokenizer: Tokenizer
    settings: _Settings
    columns: Columns
    cancelled: bool = False

    def __call__(self, task: Task, create: Create) -> Result:
        redo = task.payload if isinstance(task.payload, _Redo) else None
        tokenizer = self._reference if redo else self.tokenizer
        backend = tokenizer.backend
        counts = Counter(documents=0, tokens=0, text_bytes=0, nulls=0, repaired=0)
        batches = self._tokenize(redo.spans if redo else task.payload, tokenizer, counts)
        if self.settings.format == "megatron":
            write_megatron(batches, create, tokenizer.dtype)
        else:
            write_lists(batches, create, self.columns.schema)
        disagreement = redo.disagreement if redo else tokenizer.disagreement
        return Result(counts, {"backend": backend, **({"disagreement": disagreement} if disagreement else {})})

    @cached_property
    def _reference(self) -> Tokenizer:
        return self.tokenizer.as_reference()

    def _tokenize(self, spans: Sequence[Span], tokenizer: Tokenizer, counts: Counter[str]) -> Iterator[Tokenized]:
        for span in spans:
            for block in span.blocks(self.columns):
                if self.cancelled:
                    raise JobError("The job was stopped.")
                batch = block.parse(self.columns)
                texts = self._valid(batch, counts)
                ids, offsets = tokenizer.encode(texts, self.settings.eos)
                counts.update(documents=len(texts), tokens=len(ids), text_bytes=len(texts.data), nulls=batch.nulls)
                yield Tokenized(ids, offsets, batch.kept)

    def _valid(self, batch: Batch, counts: Counter[str]) -> Texts:
        row = batch.texts.first_invalid()
        if row is None:
            return batch.texts
        if self.settings.invalid_utf8 == "error":
            raise DataError(
                f"{batch.place(row)} is not valid UTF-8: {batch.texts.describe_invalid(row)}. Give the file's encoding "
                "(--encoding), or pass invalid_utf8='replace' (--invalid-utf8 replace) to read such bytes as U+FFFD."
            )
        texts = batch.texts.repaired()
        counts["repaired"] += sum(old != new for old, new in zip(batch.texts.to_bytes(), texts.to_bytes(), strict=True))
        return texts
