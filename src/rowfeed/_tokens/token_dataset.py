"""TokenDataset."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from rowfeed._errors import DataError, printable, warn
from rowfeed._runtime.arguments import flag, one_of, whole_number
from rowfeed._storage.listing import Listing, Paths, list_paths
from rowfeed._tables.dataset import ParquetDataset, check_split_size, selection_of
from rowfeed._tables.files.job_output import MANIFEST, finished_files
from rowfeed._tables.filters.split_keys import SplitKey
from rowfeed._tables.memory.frames import Tables, tables_in
from rowfeed._tokens.checks import first_cut_answer, refuse_packed_rows
from rowfeed._tokens.columns import INPUT_IDS, LABELS, ColumnNames
from rowfeed._tokens.list_stream import ListStream
from rowfeed._tokens.megatron_stream import MegatronStream, holds_megatron_files
from rowfeed._tokens.packed_rows import PackedRows
from rowfeed._tokens.packings import WholePacking
from rowfeed._tokens.stream import TokenStream
from rowfeed._tokens.vocabularies import Vocabulary, recorded_vocabularies, require_one_tokenizer

# A batch of one such row takes 400 MB.
_MOST_SEQ_LEN = 1 << 24
_TOO_LONG = ("split", "truncate", "truncate_all", "drop", "error")


class TokenDataset:
    """Tokenized documents, packed into rows of `seq_len` tokens. `len()` is the number of rows.

    A loader gives int64 `input_ids`, `labels` and `position_ids`. Positions restart with each document and
    row, and a label that would be predicted from another document is -100. The loader's `columns` can also name
    the boundaries of the documents in the flattened batch: `cu_seqlens`, or Hugging Face's `cu_seq_lens_q`,
    `cu_seq_lens_k`, `max_length_q` and `max_length_k`.

    Parquet lists lose the padding that an `attention_mask` column marks.

    Args:
        path: This is the output of `tokenize` or `tokenize_chat`; Megatron files, by their prefix, either file or
            their folder; Parquet files with a list of tokens in each row; a list of any one kind; a
            table in memory; or a `ParquetDataset`.
        seq_len: A row has this many tokens, at most 2**24.
        pack: `"stream"` lays the documents end to end and cuts them where a row ends. Only its last row is
            padded, with id 0 and label -100. `"whole"` cuts no document that fits a row, and pads each row. It
            needs all documents' lengths, so it reads Parquet's column of tokens once, now.
        too_long: This is what `pack="whole"` does with a document of more than `seq_len` tokens. `"split"` cuts it
            into full rows and a rest. `"truncate"` keeps its first `seq_len` tokens if they have a label, and
            `"truncate_all"` in any case. `"drop"` leaves it out. These warn with the number of such documents, and
            `"error"` raises a `DataError`. The default is to split, but to raise if either kind of packing would
            cut an answer from its question, which is known by its lack of labels.
        shift: Labels are the next tokens. Otherwise they equal `input_ids`, as Hugging Face models expect.
        column: This names the Parquet column of tokens. The default is `input_ids`, or the only list of integers.
        labels: This names the Parquet column with a label for each token, such as -100 for a prompt's, or with a mask
            that has 0 where no label is wanted. The default takes a `labels` column or else the tokens, and applies
            masks of the usual names, such as `loss_mask`. With None, the labels are the tokens throughout.
        ignore: These Parquet columns are taken to be absent, such as a mask or stored `position_ids`.
        check_tokenizer: Files that jobs wrote with different tokenizers are a `DataError`, also in a `Mix`.
        filesystem: This is as for `ParquetDataset`.
        storage_options: This is as for `ParquetDataset`.
        cache: This is as for `ParquetDataset`.
    """

    def __init__(
        self,
        path: Paths | Tables | ParquetDataset,
        seq_len: int,
        *,
        pack: str = "stream",
        too_long: str | None = None,
        shift: bool = False,
        column: str | None = None,
        labels: str | None = LABELS,
        ignore: str | Sequence[str] = (),
        check_tokenizer: bool = True,
        filesystem: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Any = None,
    ) -> None:
        seq_len, shift = whole_number("seq_len", seq_len, 1, _MOST_SEQ_LEN), flag("shift", shift)
        is_whole = one_of("pack", pack, ("stream", "whole")) == "whole"
        if too_long is not None and one_of("too_long", too_long, _TOO_LONG) != "split" and not is_whole:
            raise ValueError(
                f"too_long={too_long!r} needs pack='whole'. The stream cuts documents wherever a row ends."
            )
        for name, value in ("column", column), ("labels", labels):
            if not isinstance(value, str | None):
                raise TypeError(f"{name} must be the name of a column or None, not {value!r}.")
        storage = {"filesystem": filesystem, "storage_options": storage_options, "cache": cache}
        names = ColumnNames(column, labels, (ignore,) if isinstance(ignore, str) else tuple(ignore))
        stream = _open_stream(path, names, storage)
        self._vocabularies = recorded_vocabularies(stream.files) if flag("check_tokenizer", check_tokenizer) else []
        require_one_tokenizer(self._vocabularies)
        if isinstance(stream, ListStream):
            refuse_packed_rows(stream.rows, stream.columns, names.ignored)
        self._too_long = too_long
        self._rows = PackedRows(
            stream, seq_len, shift, is_whole, "split" if too_long in (None, "error") else str(too_long)
        )
        self._refuse_cut_answers()
        _report_long_documents(self._rows, too_long)

    @property
    def seq_len(self) -> int:
        """The number of tokens in a row."""
        return self._rows.seq_len

    def __len__(self) -> int:
        return self._rows.count

    def split(self, fraction: float, *, by: SplitKey = None, seed: int = 0) -> tuple[Self, Self]:
        """Return two datasets: the rest, and about `fraction` of the documents. Each is packed on its own.

        A document goes to a side as a row does in `ParquetDataset.split`, so the format, `seq_len` and `pack` do not
        change it.

        Args:
            fraction: This is the chance that a document goes to the second dataset.
            by: This is as for `ParquetDataset.split`. Megatron files have no columns.
            seed: It must be the same on every rank.
        """
        rest, part = copy.copy(self), copy.copy(self)
        rest._rows, part._rows = map(self._rows.of_stream, self._rows.stream.split(fraction, by, seed))
        rest._refuse_cut_answers()
        part._refuse_cut_answers()
        if by is None:
            check_split_size(self._rows.files, self._rows.stream.documents, part._rows.stream.documents, fraction)
        if len(self) and 0 < fraction < 1 and not (len(rest) and len(part)):
            warn(
                f"The split has {len(rest):,} and {len(part):,} rows: there are too few documents for a fraction of "
                f"{fraction}. Try another seed or fraction."
            )
        return rest, part

    def documents(self, row: int) -> list[dict[str, Any]]:
        """Return the documents in a row, from left to right, without reading other rows.

        Each is a dict. `file` is the path of its file, and `document` its number there, which for Parquet is the
        row. The packed row has its tokens `start` to `stop`, from the position `offset` on.

        Args:
            row: This is the row's number, as `RowIndex()` gives it.
        """
        if not 0 <= (row := whole_number("row", row)) < len(self):
            padding = " RowIndex() gives -1 for a row of padding." if row == -1 else ""
            raise IndexError(f"There is no row {row:,}: the dataset has {len(self):,}.{padding}")
        return [found._asdict() for found in self._rows.documents(row)]

    def __repr__(self) -> str:
        rows = self._rows
        return (
            f"TokenDataset({rows.count:,} rows, seq_len={rows.seq_len}, shift={rows.shift}, "
            f"{rows.stream.documents:,} documents, {rows.packing.summary})"
        )

    def _refuse_cut_answers(self) -> None:
        rows, stream = self._rows, self._rows.stream
        is_whole = isinstance(rows.packing, WholePacking)
        cuts_none = isinstance(rows.packing, WholePacking) and not rows.packing.long_documents
        if self._too_long or cuts_none or not isinstance(stream, ListStream):
            return
        if (start := first_cut_answer(stream.rows, stream.columns, rows.seq_len, is_whole)) is None:
            return
        repair = "Raise seq_len, or give too_long='truncate' or 'drop'" if is_whole else "Give pack='whole'"
        raise DataError(
            f"A row of seq_len={rows.seq_len:,} ends inside {_document_at(rows, start)}, so its answer would be "
            f"learned without its question. {repair}. To cut such documents all the same, give too_long='split'."
        )


def _document_at(rows: PackedRows, token: int) -> str:
    (found,) = rows.documents_between(token, token + 1)
    return f"document {found.document:,} of {printable(found.file)}"


def _report_long_documents(rows: PackedRows, too_long: str | None) -> None:
    if not isinstance(packing := rows.packing, WholePacking) or not packing.long_documents:
        return
    found = (
        f"{packing.long_documents:,} of {rows.stream.documents:,} documents are longer than seq_len={rows.seq_len:,}, "
        f"and the longest has {packing.longest:,} tokens"
    )
    if too_long == "error":
        raise DataError(
            f"{found}. The first is {_document_at(rows, packing.first_long_token)}. "
            "Raise seq_len, or give too_long='split', 'truncate' or 'drop'."
        )
    if too_long in (None, "split"):
        warn(f"{found}. They are split over several rows, so their later parts do not see their start.")
        return
    fate = "dropped" if too_long == "drop" else "truncated"
    unlabelled = f" and the {len(packing.left_out):,} with no label left are dropped" if len(packing.left_out) else ""
    warn(f"{found}. They are {fate}{unlabelled}, which leaves out {rows.tokens - packing.kept_tokens:,} tokens.")


def vocabularies_of(dataset: TokenDataset | ParquetDataset) -> list[Vocabulary]:
    """Return what the jobs that wrote a dataset's tokens recorded of their tokenizers."""
    if isinstance(dataset, TokenDataset):
        return dataset._vocabularies
    rows = selection_of(dataset)
    has_tokens = any(column.name == INPUT_IDS for column in rows.table.catalog.top_level)
    return recorded_vocabularies(rows.files) if has_tokens else []


def packed_rows_of(dataset: TokenDataset) -> PackedRows:
    return dataset._rows


def _open_stream(source: Any, names: ColumnNames, storage: Mapping[str, Any]) -> TokenStream:
    if tables_in(source):
        return ListStream(selection_of(ParquetDataset(source, **storage)), names)
    if isinstance(source, ParquetDataset):
        if given := [name for name, value in storage.items() if value is not None]:
            raise ValueError(f"Give {given[0]}= to the ParquetDataset, which has opened the files already.")
        return ListStream(selection_of(source), names)
    is_several = isinstance(source, Sequence | Iterator) and not isinstance(source, str | bytes)
    paths: list[Any] = list(source) if is_several else [source]
    if not paths:
        raise ValueError("The list of paths is empty.")
    listings = [finished_files(_list(path, storage)) for path in paths]
    others = [(path, listing) for path, listing in zip(paths, listings, strict=True) if _is_parquet(listing)]
    if others and any(map(holds_megatron_files, listings)):
        where = others[0][1].files[0] if others[0][1].named else printable(others[0][1].root)
        raise ValueError(f"{where} holds no Megatron files, but other paths do. For two formats, use a Mix.")
    if others:
        return ListStream(selection_of(ParquetDataset([path for path, _ in others], **storage)), names)
    if names.tokens is not None or names.labels not in (None, LABELS):
        raise ValueError("Megatron files have no columns. column= and labels= are for Parquet.")
    return MegatronStream.open(listings)


def _is_parquet(listing: Listing) -> bool:
    """Whether it must be read as Parquet. A job whose input was empty leaves no files of either format."""
    if not listing.files and not any(file.path.endswith(f"/{MANIFEST}") for file in listing.hidden):
        raise FileNotFoundError(f"{printable(listing.root)} holds no token files, in Megatron's format or Parquet.")
    return bool(listing.files) and not holds_megatron_files(listing)


def _list(path: Any, storage: Mapping[str, Any]) -> Listing:
    try:
        return list_paths([path], **storage)[0]
    except FileNotFoundError:
        # Megatron names a pair of files by what comes before their endings.
        for ending in ".idx", ".bin":
            with suppress(FileNotFoundError):
                return list_paths([os.fspath(path) + ending], **storage)[0]
        raise
