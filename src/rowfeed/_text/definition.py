"""Finds what a user's `tokenizer` argument stands for."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rowfeed._errors import printable

TOKENIZER_FILE = "tokenizer.json"
# The files that may name the special tokens, the most trusted first.
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Definition:
    """All that decides a tokenizer's ids, in a form that pickles."""

    name: str  # for messages
    json: str = field(repr=False)
    # What its settings name, of which the first counts: a token, an id, or None for no end token.
    end_tokens: tuple[str | int | None, ...] = ()
    splits_special_tokens: bool = False


@contextmanager
def text_extra() -> Iterator[None]:
    """Turn a failed import into an error that says which extra to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"Tokenizing needs {error.name}. Install it with: pip install 'rowfeed[text]'") from error


def find_definition(spec: Any) -> Definition:
    if isinstance(spec, str | os.PathLike):
        return _from_file(find_file(spec), printable(os.fsdecode(spec)))
    inner = getattr(spec, "backend_tokenizer", spec)
    if not hasattr(inner, "to_str"):
        raise TypeError(
            "tokenizer must be a Hub name, a folder, a tokenizer.json, or a tokenizer of `tokenizers` or a fast one "
            f"of `transformers`, not a {type(spec).__name__}."
        )
    try:
        text = inner.to_str()
    except Exception as error:
        raise ValueError(f"The tokenizer has a part that cannot be saved as JSON: {error}") from error
    end_tokens = (spec.eos_token_id,) if hasattr(spec, "eos_token_id") else ()
    name = printable(getattr(spec, "name_or_path", "") or type(spec).__name__)
    return Definition(name, text, end_tokens, getattr(inner, "encode_special_tokens", False))


def find_file(spec: str | os.PathLike[str]) -> Path:
    path = Path(spec).expanduser()
    if os.fspath(spec) == "":
        raise ValueError("tokenizer is empty. Give a Hub name, a folder or a tokenizer.json.")
    if path.is_file():
        return path
    if (path / TOKENIZER_FILE).is_file():
        return path / TOKENIZER_FILE
    if path.is_dir():
        raise FileNotFoundError(
            f"{printable(str(path))} holds no {TOKENIZER_FILE}. To make one from other tokenizer files, "
            "load them with transformers' AutoTokenizer and call save_pretrained."
        )
    if isinstance(spec, str) and _HUB_NAME.fullmatch(spec) and not spec.endswith(".json"):
        return _from_hub(spec)
    raise FileNotFoundError(f"There is no tokenizer file or folder {printable(str(path))}.")


def _from_hub(name: str) -> Path:
    """Return the path of a Hub tokenizer. A cached copy wins, so a rerun has the same and needs no network."""
    path = _cached(name) or _download(name)
    if not path.with_name(SETTINGS_FILES[0]).exists():
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        # The file whose presence is tested comes last, so that a broken download is taken up again.
        for file in reversed(SETTINGS_FILES):
            with suppress(EntryNotFoundError):
                hf_hub_download(name, file, revision=path.parent.name)
    return path


def _cached(name: str) -> Path | None:
    """Look in the Hub's cache directly, since importing its client takes as long as tokenizing 30 MB."""
    with text_extra():
        from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    with suppress(OSError, ValueError):
        path = repository / "snapshots" / (repository / "refs" / "main").read_text().strip() / TOKENIZER_FILE
        return path if path.is_file() else None
    return None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, TOKENIZER_FILE))
    except Exception as error:
        reason = printable(str(error).strip().partition("\n")[0])
        raise FileNotFoundError(
            f"{name} is not a file or folder here, and its {TOKENIZER_FILE} did not come from the Hugging Face Hub: "
            f"{reason} Check the name; a private or gated model needs HF_TOKEN."
        ) from error


def _from_file(path: Path, name: str) -> Definition:
    named: list[str | int | None] = []
    # The settings beside a file of another name may belong to another tokenizer.
    for file in SETTINGS_FILES if path.name == TOKENIZER_FILE else ():
        settings = _read_settings(path.with_name(file))
        named += [_token_of(settings[key]) for key in ("eos_token", "eos_token_id") if key in settings]
    end_tokens = tuple(sorted(named, key=lambda token: token is None))
    try:
        return Definition(name, path.read_bytes().decode("utf-8-sig"), end_tokens)
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not a {TOKENIZER_FILE}: it is not UTF-8 text.") from None


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{printable(str(path))} is not a JSON object: {error}") from None


def _token_of(value: Any) -> str | int | None:
    if isinstance(value, dict):
        value = value.get("content")
    elif isinstance(value, list):
        value = value[0] if value else None
    return value if isinstance(value, str | int) else None
