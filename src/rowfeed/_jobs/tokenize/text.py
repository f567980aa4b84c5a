"""`rowfeed.tokenize`, which turns documents into token files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._formats.text import check_encoding
from rowfeed._jobs.job import Summary
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.tokenize.job import input_columns, run_tokenizing
from rowfeed._jobs.tokenize.sources import open_source
from rowfeed._jobs.tokenize.spans import Batch
from rowfeed._jobs.tokenize.writers import IDS_COLUMN, SUFFIXES, Tokenized
from rowfeed._runtime.arguments import flag, one_of
from rowfeed._storage.listing import PathLike
from rowfeed._tables.files.job_output import Record
from rowfeed._text.texts import Texts
from rowfeed._text.tokenizer import Tokenizer, open_tokenizer

INVALID_UTF8 = ("error", "replace")


def tokenize(
    source: Any,
    output: PathLike,
    tokenizer: Any,
    *,
    column: str = "text",
    eos: bool = True,
    special_tokens: bool = True,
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
    append: bool = False,
    progress: bool = True,
    filesystem: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Turn text into token files, in the input's order. Run it again to resume.

    The ids are those of Hugging Face's `tokenizers`, from the fastest library that agrees with it. The arguments that
    are not described here are those of `preprocess`, but local tasks run on threads.

    Args:
        source: Give Parquet, JSON Lines or text files, as a file, folder, pattern or URL or a list of them. A
            `ParquetDataset`, a table in memory, or any iterable of strings or dicts will also do.
        output: The token files are written to this folder.
        tokenizer: Give a name on the Hub, a folder, a `tokenizer.json`, or an object of `tokenizers` or `transformers`.
            A cached copy of a name is used without asking the Hub.
        column: This column or key holds the text.
        eos: End each document with the end token, unless the tokenizer does so itself.
        special_tokens: Add the tokens that the tokenizer puts around a text. Give False for text that has its own.
        format: `"megatron"` writes pairs of `.bin` and `.idx`, and `"parquet"` a list column `input_ids`.
        keep: These input columns are written beside `input_ids` in Parquet. Give their names, or a schema to set their
            types too. Text files have the column `path`.
        eos_token: This token or id is used in place of the tokenizer's own end token.
        lines: In text files, each line that is not blank is a document, and not each file.
        encoding: JSON Lines and text files have this encoding. The default is UTF-8, and a byte order mark overrules
            it.
        invalid_utf8: A document that is not UTF-8 is an `"error"`. `"replace"` puts U+FFFD for its bad bytes.
        backend: Give `"tokenizers"`, `"gigatoken"`, `"tokie"` or `"fastokens"` to force that library.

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
        append=append,
        progress=progress,
        filesystem=filesystem,
        storage_options=storage_options,
    )
    encoder = _TextEncoder(
        one_of("format", format, list(SUFFIXES)),
        flag("eos", eos),
        flag("special_tokens", special_tokens),
        one_of("invalid_utf8", invalid_utf8, INVALID_UTF8),
    )
    columns = input_columns(column, keep, encoder.list_columns)
    if columns.keep and format != "parquet":
        raise ValueError("Megatron's files hold only tokens. To keep columns, pass format='parquet'.")
    if eos_token is not None and not eos:
        raise ValueError("eos_token has no effect with eos=False. Leave out one of them.")
    opened = open_tokenizer(tokenizer, backend, eos_token=eos_token)
    if eos:
        opened.require_eos()
    documents = open_source(source, output, columns, flag("lines", lines), check_encoding(encoding), options)
    return run_tokenizing(documents, output, opened, encoder, options)


@dataclass(frozen=True)
class _TextEncoder:
    format: str
    eos: bool
    special_tokens: bool
    invalid_utf8: str

    list_columns = (IDS_COLUMN,)
    releases_gil = True

    def settings(self, tokenizer: Tokenizer) -> Record:
        # `invalid_utf8` is left out: it changes no finished part, so a rerun may change it.
        given = {} if self.special_tokens else {"special_tokens": False}
        return {"eos": self.eos, "eos_id": tokenizer.eos_id if self.eos else None, **given}

    def resume(self, settings: Record) -> None:
        pass

    def counts(self) -> Counter[str]:
        return Counter(documents=0, tokens=0, text_bytes=0, nulls=0, repaired=0)

    def encode(self, batch: Batch, tokenizer: Tokenizer, counts: Counter[str]) -> Tokenized:
        texts = self._valid(batch, counts)
        ids, offsets = tokenizer.encode(texts, self.eos, self.special_tokens, batch.place)
        counts.update(documents=len(texts), tokens=len(ids), text_bytes=len(texts.data), nulls=batch.nulls)
        return Tokenized(ids, offsets, batch.kept)

    def _valid(self, batch: Batch, counts: Counter[str]) -> Texts:
        row = batch.texts.first_invalid()
        if row is None:
            return batch.texts
        if self.invalid_utf8 == "error":
            raise DataError(
                f"{batch.place(row)} is not valid UTF-8: {batch.texts.describe_invalid(row)}. Pass "
                "invalid_utf8='replace' (--invalid-utf8 replace) to read such bytes as U+FFFD, or start over with "
                "the file's encoding= and overwrite=True (--encoding, --overwrite)."
            )
        texts = batch.texts.repaired()
        counts["repaired"] += sum(old != new for old, new in zip(batch.texts.to_bytes(), texts.to_bytes(), strict=True))
        return texts
