"""The job that `tokenize` and `tokenize_chat` share. They differ in the encoder that they give it."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from rowfeed._errors import JobError, warn
from rowfeed._jobs.inputs import column_names
from rowfeed._jobs.job import Create, Job, Receipt, Result, Summary, Task
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.runner import run_job
from rowfeed._jobs.tokenize.spans import Batch, Columns, Span, TextSource
from rowfeed._jobs.tokenize.writers import SUFFIXES, Tokenized, write_lists, write_megatron
from rowfeed._runtime.caching import cached_property
from rowfeed._storage.listing import PathLike
from rowfeed._tables.files.job_output import Record
from rowfeed._text.tokenizer import REFERENCE, Tokenizer

# Of the token files' layout, and of how the input is divided among them.
VERSION = 1


class Encoder(Protocol):
    """Turns a batch of documents into tokens. It is pickled for worker processes."""

    @property
    def format(self) -> str: ...

    @property
    def list_columns(self) -> tuple[str, ...]:
        """The names of the output's columns that have a value for each token."""

    @property
    def releases_gil(self) -> bool: ...

    def settings(self, tokenizer: Tokenizer) -> Record:
        """Return what a rerun must match."""

    def resume(self, settings: Record) -> None:
        """Adopt those of the job's recorded settings that the user does not choose."""

    def counts(self) -> Counter[str]:
        """Return the totals that `encode` adds to, all zero."""

    def encode(self, batch: Batch, tokenizer: Tokenizer, counts: Counter[str]) -> Tokenized: ...


def input_columns(column: Any, keep: Any, written: Sequence[str]) -> Columns:
    """Check the arguments that name columns. `written` are those that the output has anyway."""
    if not isinstance(column, str):
        raise TypeError(f"column must be a column's name, not {column!r}.")
    schema = keep.remove_metadata() if isinstance(keep, pa.Schema) else None
    names = column_names("keep", keep if schema is None else schema.names) if keep else []
    for name in written:
        if name in names:
            raise ValueError(f"keep must not name {name!r}, which the output has already.")
    return Columns(column, tuple(names), schema if names else pa.schema([]))


def run_tokenizing(
    source: TextSource, output: PathLike, tokenizer: Tokenizer, encoder: Encoder, options: JobOptions
) -> Summary:
    try:
        return run_job(_TokenizeJob(tokenizer, encoder, source), output, options)
    finally:
        if source.columns.ranges:
            source.columns.ranges.close()


@dataclass(frozen=True)
class _Redo:
    """The payload of a task that is done again by the reference."""

    spans: Sequence[Span]
    disagreement: str


class _TokenizeJob(Job):
    kind = "tokenize"
    unit = "bytes"
    shown_counts = ("tokens",)
    sizes = ("date",)  # an append has its own

    def __init__(self, tokenizer: Tokenizer, encoder: Encoder, source: TextSource) -> None:
        self._source, self._tokenizer, self._encoder = source, tokenizer, encoder
        self.suffixes = SUFFIXES[encoder.format]
        self.on_threads = encoder.releases_gil or source.is_small
        if source.input_files:
            self.input_files = source.input_files(partial(_TokenizeJob, tokenizer, encoder))
        self.inputs, self.total = source.identity, source.size
        self.inputs_are_pinned = source.stream is None
        # The back end is left out: it changes no finished part, so a rerun may change it.
        self.settings = {
            "version": VERSION,
            "format": encoder.format,
            "column": source.columns.text,
            "keep": {field.name: str(field.type) for field in source.columns.schema or ()},
            "tokenizer": tokenizer.digest,
            "vocab_size": tokenizer.vocab_size,
            "dtype": tokenizer.dtype.name if encoder.format == "megatron" else "int32",
            **encoder.settings(tokenizer),
        }
        self._work = _TokenizeWork(tokenizer, encoder, source.columns)
        self.worker = partial(_itself, self._work)

    def tasks(self) -> Iterable[Task]:
        return self._source.tasks()

    def released_inputs(self) -> Record | None:
        ranges = self._source.columns.ranges
        return ranges.released_identity() if ranges else None

    def resume(self, settings: Record) -> None:
        self._encoder.resume(settings)
        self.settings |= self._encoder.settings(self._tokenizer)

    def cancel(self) -> None:
        self._work.cancelled = True

    def revisions(self, receipts: Sequence[Receipt]) -> Iterator[tuple[int, Task]]:
        """Redo all parts of a back end that was wrong once, since it may also have been where no sample looked."""
        disagreement = _disagreement(receipts)
        suspect = {each.task: each for each in receipts if each.details.get("backend", REFERENCE) != REFERENCE}
        if not disagreement or not suspect:
            return
        if not self._source.can_be_read_again:
            raise JobError(
                f"{disagreement} So {len(suspect):,} earlier part(s) may be wrong too, and an iterator cannot be read "
                "again. Run the job on a new iterator, with backend='tokenizers' and overwrite=True."
            )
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
        backends = sorted({each.details["backend"] for each in receipts if "backend" in each.details})
        failed = list(_failed(receipts))
        return {
            # A path would differ from machine to machine.
            "tokenizer_name": None if os.path.exists(os.path.expanduser(name)) else name,
            "vocabulary": self._tokenizer.vocabulary_digest,
            "backend": "+".join(backends) or self._tokenizer.backend,
            "disagreement": _disagreement(receipts),
            **({"failed": failed} if failed else {}),
        }


def _failed(receipts: Iterable[Receipt]) -> Iterator[tuple[int, str]]:
    """Yield the documents that were left out. A task numbers them from its own first one."""
    first = 0
    for receipt in receipts:
        failed = receipt.details.get("failed", ())
        yield from ((first + row, error) for row, error in failed)
        first += receipt.counts["documents"] + len(failed)


def _disagreement(receipts: Iterable[Receipt]) -> str | None:
    return next((str(found) for each in receipts if (found := each.details.get("disagreement"))), None)


def _itself(work: "_TokenizeWork") -> "_TokenizeWork":
    return work


@dataclass
class _TokenizeWork:
    tokenizer: Tokenizer
    encoder: Encoder
    columns: Columns
    cancelled: bool = False

    def __call__(self, task: Task, create: Create) -> Result:
        redo = task.payload if isinstance(task.payload, _Redo) else None
        tokenizer = self._reference if redo else self.tokenizer
        backend = tokenizer.backend
        counts = self.encoder.counts()
        failed: list[tuple[int, str]] = []
        batches = self._tokenize(redo.spans if redo else task.payload, tokenizer, counts, failed)
        if self.encoder.format == "megatron":
            write_megatron(batches, create, tokenizer.dtype)
        else:
            write_lists(batches, create, self.columns.schema, self.encoder.list_columns)
        disagreement = redo.disagreement if redo else tokenizer.disagreement
        details = {"backend": backend, "disagreement": disagreement, "failed": failed}
        return Result(counts, {name: value for name, value in details.items() if value})

    @cached_property
    def _reference(self) -> Tokenizer:
        return self.tokenizer.as_reference()

    def _tokenize(
        self, spans: Sequence[Span], tokenizer: Tokenizer, counts: Counter[str], failed: list[tuple[int, str]]
    ) -> Iterator[Tokenized]:
        for span in spans:
            for block in span.blocks(self.columns):
                if self.cancelled:
                    raise JobError("The job was stopped.")
                first = counts["documents"] + len(failed)
                batch = self.encoder.encode(block.parse(self.columns), tokenizer, counts)
                failed += [(first + row, error) for row, error in batch.failed]
                yield batch
