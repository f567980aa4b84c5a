"""TokenDataset."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rowfeed._datasets.dataset import ParquetDataset, selection_of
from rowfeed._datasets.job_output import MANIFEST, finished_files
from rowfeed._datasets.token_files import MegatronStream, holds_megatron_files
from rowfeed._datasets.token_lists import LABELS, ListStream
from rowfeed._datasets.token_stream import TokenStream
from rowfeed._errors import printable, warn
from rowfeed._runtime.arguments import flag, whole_number
from rowfeed._storage.listing import Listing, Paths, list_paths

# Megatron's files have no row groups, so the plan permutes blocks of rows: large enough for a fast read, and
# so many that each rank gets other rows in each epoch. Saved states depend on both numbers.
_BLOCK_TOKENS = 1 << 19
_FEWEST_BLOCKS = 64


class TokenDataset:
    """Tokenized documents, packed end to end into rows of `seq_len` tokens.

    A loader gives int64 `input_ids`, `labels` and `position_ids`. Positions restart with each document and
    row, and a label that would be predicted from another document is -100. Tokens that do not fill a last
    row are left out. `len()` is the number of rows.

    Args:
        path: The output of `tokenize`; Megatron files, by their prefix, either file or their folder; Parquet
            files with a list of tokens in each row; a list of any one kind; or a `ParquetDataset`.
        seq_len: Tokens per row.
        shift: Labels are the next tokens. Otherwise they equal `input_ids`, as Hugging Face models expect.
        column: The Parquet column of tokens. The default is `input_ids`, or the only list of integers.
        labels: The Parquet column with a label for each token, such as -100 for a prompt's. The default is
            used if the files have it. With None, labels come from the tokens.
        filesystem: As for `ParquetDataset`.
        storage_options: As for `ParquetDataset`.
        cache: As for `ParquetDataset`.
    """

    def __init__(
        self,
        path: Paths | ParquetDataset,
        seq_len: int,
        *,
        shift: bool = False,
        column: str | None = None,
        labels: str | None = LABELS,
        filesystem: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Any = None,
    ) -> None:
        seq_len, shift = whole_number("seq_len", seq_len, minimum=1), flag("shift", shift)
        for name, value in ("column", column), ("labels", labels):
            if not isinstance(value, str | None):
                raise TypeError(f"{name} must be the name of a column or None, not {value!r}.")
        storage = {"filesystem": filesystem, "storage_options": storage_options, "cache": cache}
        self._rows = rows = PackedRows(_open_stream(path, column, labels, storage), seq_len, shift)
        if rows.tokens and not rows.count:
            warn(f"The dataset has no rows: its {rows.tokens:,} tokens are fewer than seq_len={seq_len:,}.")

    @property
    def seq_len(self) -> int:
        return self._rows.seq_len

    def __len__(self) -> int:
        return self._rows.count

    def __repr__(self) -> str:
        rows = self._rows
        return (
            f"TokenDataset({rows.count:,} rows, seq_len={rows.seq_len}, shift={rows.shift}, "
            f"{rows.stream.documents:,} documents, {rows.tokens % rows.seq_len:,} tokens left over)"
        )


class PackedRows:
    """A stream of tokens, cut into rows. The rest of rowfeed knows a `TokenDataset` only by this."""

    def __init__(self, stream: TokenStream, seq_len: int, shift: bool) -> None:
        self.stream, self.seq_len, self.shift = stream, seq_len, shift
        # [units + 1]: where each starts in the stream.
        self.unit_starts = np.concatenate([[0], np.cumsum(stream.unit_tokens)])
        self.tokens = int(self.unit_starts[-1])
        self.count = self.tokens // seq_len
        # [groups + 1]: the first row of each group of rows that the plan permutes.
        if stream.is_seekable:
            block = max(1, min(_BLOCK_TOKENS // seq_len, self.count // _FEWEST_BLOCKS))
            self.group_starts = np.append(np.arange(0, self.count, block), self.count)
        else:
            # A row belongs to the row group in which it starts.
            self.group_starts = np.minimum(-(-self.unit_starts // seq_len), self.count)

    @property
    def identity(self) -> dict[str, Any]:
        """What a saved state must match."""
        selection = f"{self.stream.selection}, packed to seq_len={self.seq_len}"
        return {"rows": self.count, "data": self.stream.fingerprint, "selection": selection}

    def unpruned(self) -> "PackedRows":
        """Return the same rows, known as those of all files, even of partitions that `where` has left out."""
        return PackedRows(self.stream.unpruned(), self.seq_len, self.shift)


def packed_rows_of(dataset: TokenDataset) -> PackedRows:
    return dataset._rows


def _open_stream(
    source: Paths | ParquetDataset, column: str | None, labels: str | None, storage: Mapping[str, Any]
) -> TokenStream:
    if isinstance(source, ParquetDataset):
        if given := [name for name, value in storage.items() if value is not None]:
            raise ValueError(f"Give {given[0]}= to the ParquetDataset, which has opened the files already.")
        return ListStream(selection_of(source), column, labels)
    is_several = isinstance(source, Sequence | Iterator) and not isinstance(source, str | bytes)
    paths: list[Any] = list(source) if is_several else [source]  # type: ignore[arg-type]
    if not paths:
        raise ValueError("The list of paths is empty.")
    listings = [finished_files(_list(path, storage)) for path in paths]
    others = [(path, listing) for path, listing in zip(paths, listings, strict=True) if _is_parquet(listing)]
    if others and any(map(holds_megatron_files, listings)):
        where = others[0][1].files[0] if others[0][1].named else printable(others[0][1].root)
        raise ValueError(f"{where} holds no Megatron files, but other paths do. For two formats, use a Mix.")
    if others:
        return ListStream(selection_of(ParquetDataset([path for path, _ in others], **storage)), column, labels)
    if column is not None or labels not in (None, LABELS):
        raise ValueError("Megatron files have no columns. column= and labels= are for Parquet.")
    return MegatronStream(listings)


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
