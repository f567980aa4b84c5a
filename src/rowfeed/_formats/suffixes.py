"""Says what a file holds, as far as its name tells. This is the only list of suffixes."""

import posixpath
import re
from enum import StrEnum


class Format(StrEnum):
    """A kind of file. The values appear in messages, and the first three in the records of jobs."""

    PARQUET = "Parquet"
    JSON_LINES = "JSON Lines"
    TEXT = "text"
    CSV = "CSV"
    JSON = "JSON"  # either JSON Lines, or a description of the files beside it
    MARKDOWN = "Markdown"
    PDF = "PDF"
    OTHER_TABLE = "another table format"
    ARCHIVE = "an archive"
    BINARY = "media or weights"
    SOURCE = "code, settings or a log"


_SUFFIXES = {
    Format.PARQUET: ".parquet .parq .pq",
    Format.JSON_LINES: ".jsonl .ndjson .jsonlines",
    Format.TEXT: ".txt .text",
    Format.CSV: ".csv .tsv",
    Format.JSON: ".json",
    Format.MARKDOWN: ".md",
    Format.PDF: ".pdf",
    Format.OTHER_TABLE: ".orc .avro .arrow .feather .xlsx",
    Format.ARCHIVE: ".zip .tar .tgz",
    Format.BINARY: ".png .jpg .jpeg .webp .mp4 .mkv .wav .flac .mp3 .npy .pt .safetensors",
    Format.SOURCE: ".yaml .yml .toml .py .ipynb .log .html",
}
_FORMAT_OF_SUFFIX = {suffix: format for format, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
_NOTE_BYTES = 1 << 20
_NOTES = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?)(\.\w+)?")


def format_of(path: str) -> Format | None:
    """Return the format that a file's name gives, whatever its compression, or None if the name says nothing."""
    return _FORMAT_OF_SUFFIX.get(suffix_of(path))


def suffix_of(path: str) -> str:
    """Return the suffix that names a file's format: ".csv" for "a.CSV.gz"."""
    _, dot, suffix = bare_name(path).rpartition(".")
    return dot and dot + suffix


def bare_name(path: str) -> str:
    """Return a file's name in lower case, without the suffix of its compression."""
    name = posixpath.basename(path).lower()
    return name.rpartition(".")[0] if is_compressed(name) else name


def is_compressed(path: str) -> bool:
    return path.lower().endswith(_COMPRESSED)


def is_note(path: str) -> bool:
    """Return whether a file only describes the data beside it, as README.md and dataset_info.json do."""
    return bool(_NOTES.fullmatch(bare_name(path)))


def may_describe_data(path: str, size: int) -> bool:
    """Return whether a file is small and of a kind that often lies beside data, as "stats.json" is."""
    return size < _NOTE_BYTES and not is_compressed(path) and format_of(path) in (None, Format.JSON, Format.MARKDOWN)


def must_be_parquet(path: str) -> bool:
    return format_of(path) is Format.PARQUET and not is_compressed(path)


def may_be_parquet(path: str) -> bool:
    """Return whether only the content can tell, as for Hive's "000001_0" and pandas' "a.parquet.gzip"."""
    return format_of(path) in (None, Format.PARQUET, Format.ARCHIVE) and not must_be_parquet(path)


def is_other_table(path: str) -> bool:
    """Return whether a file holds rows and columns, but not as Parquet."""
    return format_of(path) in (Format.CSV, Format.OTHER_TABLE)
