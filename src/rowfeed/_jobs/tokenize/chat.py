"""`rowfeed.tokenize_chat`, which turns conversations into ids and labels."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import date
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowfeed._errors import DataError, JobError, warn
from rowfeed._formats.text import check_encoding
from rowfeed._jobs.changes import START_OVER
from rowfeed._jobs.job import Summary
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.tokenize.job import input_columns, run_tokenizing
from rowfeed._jobs.tokenize.sources import begun_job, open_source
from rowfeed._jobs.tokenize.spans import Batch
from rowfeed._jobs.tokenize.writers import IDS_COLUMN, LABELS_COLUMN, Tokenized
from rowfeed._runtime.arguments import flag, one_of
from rowfeed._storage.listing import PathLike
from rowfeed._tables.files.job_output import Record
from rowfeed._text.chat.labels import TokenLocator
from rowfeed._text.chat.messages import BadConversation
from rowfeed._text.chat.rows import READING
from rowfeed._text.chat.sources import TemplateSource, find_templates, load_chat_tokenizer
from rowfeed._text.texts import Texts
from rowfeed._text.tokenizer import Tokenizer, open_tokenizer

if TYPE_CHECKING:
    from rowfeed._text.chat.renderer import ChatText

_TRIED_FIRST = 256
_IGNORED = -100
_TO_SKIP = "To leave out and list such conversations, pass on_error='skip' (--on-error skip)."
_TO_START_OVER = "With repaired input or another template, start over with overwrite=True (--overwrite)."


def tokenize_chat(
    source: Any,
    output: PathLike,
    tokenizer: Any,
    *,
    column: str = "messages",
    loss: str = "assistant",
    template: str | os.PathLike[str] | None = None,
    on_error: str = "raise",
    allow_dropped: bool = False,
    keep: str | Sequence[str] | pa.Schema = (),
    encoding: str | None = None,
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
    """Turn conversations into Parquet with `input_ids` and `labels`, in the input's order. Run it again to resume.

    The ids are those of transformers' `apply_chat_template`. The labels are the same ids for the assistant's text and
    the token that ends its turn, and -100 elsewhere. The arguments that are not described here are those of `tokenize`,
    but local tasks run in processes.

    Args:
        source: Give Parquet or JSON Lines, as a file, folder, pattern or URL or a list of them. A `ParquetDataset`, a
            table in memory, or any iterable of dicts or of lists of messages will also do.
        column: This column holds the messages, each with `role` and `content`, or `from` and `value`. Where there is no
            `messages`, `conversations` is read, or else `prompt` and `completion`. The columns `system`, `prompt` and
            `tools` beside it are part of the conversation.
        loss: `"assistant"` labels only the assistant's turns, and `"all"` every token.
        template: This Jinja text, or the file that holds it, is used in place of the tokenizer's own chat template.
        on_error: A conversation that cannot be used is a `DataError` with `"raise"`. `"skip"` leaves it out, and lists
            it in the summary's `failed`.
        allow_dropped: Accept a template that leaves out some of a conversation, or ends an answer with no stop token.

    Returns:
        A summary, with `complete`, `failed`, and `totals` of documents, tokens, labels, and `unlabelled` conversations.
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
    one_of("loss", loss, ("assistant", "all"))
    skips = one_of("on_error", on_error, ("raise", "skip")) == "skip"
    begun = begun_job(output, options)
    reading = begun["settings"].get("reading", 1) if begun else READING
    # The first release began its jobs with no check of the template's output, and they end as they began.
    allow_dropped = flag("allow_dropped", allow_dropped) or (reading == 1 and not append)
    columns = input_columns(column, keep, _ChatEncoder.list_columns)
    columns = replace(columns, is_chat=True, reading=reading, skips=skips)
    tokenizer = load_chat_tokenizer(tokenizer)
    # Worker processes choose and check a back end for themselves.
    opened = open_tokenizer(tokenizer, backend, lazy=True)
    rules = _Rules(loss, reading, skips, allow_dropped)
    encoder = _ChatEncoder(find_templates(tokenizer, template), rules, opened.reference.special_tokens, date.today())
    conversations = open_source(source, output, columns, False, check_encoding(encoding), options)
    # Most mistakes show at once. They then leave no folder behind, which would refuse the repaired call.
    if not skips and (first := conversations.first_batch()):
        encoder.render(replace(first, chats=first.chats[:_TRIED_FIRST]))
    summary = run_tokenizing(conversations, output, opened, encoder, options)
    _report(summary, rules)
    return summary


class _Rules(NamedTuple):
    loss: str
    reading: int
    # A job's settings leave these two out, so that a job that has failed can go on with them.
    skips: bool
    allow_dropped: bool


def _report(summary: Summary, rules: _Rules) -> None:
    """Say what the output lacks. Raise if this call did not allow that, though an earlier one did."""
    totals, failed = summary.totals, len(summary.failed)
    for count, is_allowed, what, argument in (
        (failed, rules.skips, "were left out", "on_error='skip' (--on-error skip)"),
        (totals.get("dropped"), rules.allow_dropped, "lack a part", "allow_dropped=True (--allow-dropped)"),
    ):
        if count and not is_allowed:
            raise JobError(
                f"In {summary.output}, {count:,} conversation(s) {what}. To keep it, pass {argument}. {START_OVER}"
            )
    if failed:
        first = next(iter(summary.failed.values()))
        if summary.complete and not totals["documents"]:
            raise DataError(f"No conversation could be used. {first} {START_OVER}")
        warn(f"{failed:,} conversation(s) were left out, and are listed in the summary's `failed`. The first: {first}")
    if unlabelled := totals.get("unlabelled"):
        warn(
            f"{unlabelled:,} of {totals['documents']:,} conversations have nothing to learn: they have no answer, or "
            f"only answers of weight 0, so all their labels are {_IGNORED}."
        )


class _ChatEncoder:
    format = "parquet"
    list_columns = (IDS_COLUMN, LABELS_COLUMN)
    releases_gil = False

    def __init__(self, source: TemplateSource, rules: _Rules, special_tokens: list[str], today: date) -> None:
        self._source, self._rules, self._special_tokens = source, rules, special_tokens
        self._locator: TokenLocator | None = None
        self._compile(today)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ChatEncoder, (self._source, self._rules, self._special_tokens, self._today)

    def settings(self, tokenizer: Tokenizer) -> Record:
        text, rules = json.dumps(asdict(self._source), sort_keys=True), self._rules
        # Some templates write the date, so a job that goes on another day must still use its first.
        dated = {"date": self._today.isoformat()} if "strftime_now" in text else {}
        reading = {"reading": rules.reading} if rules.reading > 1 else {}
        return {"template": hashlib.sha256(text.encode()).hexdigest()[:32], "loss": rules.loss, **dated, **reading}

    def resume(self, settings: Record) -> None:
        if "date" in settings:
            self._compile(date.fromisoformat(settings["date"]))

    def counts(self) -> Counter[str]:
        return Counter(documents=0, tokens=0, labels=0, unlabelled=0, text_bytes=0)

    def render(self, batch: Batch) -> tuple[dict[int, "ChatText"], list[tuple[int, str]]]:
        """Return the texts of the conversations by their rows, and the rows that are left out with their errors."""
        rendered, failed = {}, []
        for row, chat in enumerate(batch.chats):
            try:
                rendered[row] = self._render(chat)
            except BadConversation as error:
                if not self._rules.skips:
                    raise DataError(f"{batch.place(row)} {error} {_TO_SKIP}") from None
                failed.append((row, f"{batch.place(row)} {error}"))
        return rendered, failed

    def encode(self, batch: Batch, tokenizer: Tokenizer, counts: Counter[str]) -> Tokenized:
        try:
            rendered, failed = self.render(batch)
        except DataError as error:
            raise DataError(f"{error} {_TO_START_OVER}") from None
        chats = rendered.values()
        texts = Texts.of(chat.data for chat in chats)
        # The template writes the special tokens itself.
        ids, offsets = tokenizer.encode(texts, special_tokens=False, place=lambda at: batch.place(list(rendered)[at]))
        labels = ids.astype(np.int32)
        if self._rules.loss == "assistant":
            self._locator = self._locator or TokenLocator(tokenizer.reference)
            labels[~self._locator.overlapping(ids, offsets, texts, [chat.learned for chat in chats])] = _IGNORED
        learned = np.diff(np.searchsorted(np.flatnonzero(labels != _IGNORED), offsets))  # [conversations]
        counts.update(documents=len(texts), tokens=len(ids), text_bytes=len(texts.data))
        counts.update(labels=int(learned.sum()), unlabelled=int((learned == 0).sum()))
        counts.update(["failed"] * len(failed) + ["dropped" for chat in chats if chat.fault])
        kept = [array.take(pa.array(rendered, pa.int64())) for array in batch.kept] if failed else batch.kept
        return Tokenized(ids, offsets, kept, labels, failed)

    def _compile(self, today: date) -> None:
        # Imported here, so that `from rowfeed import *` works without Jinja.
        from rowfeed._text.chat.renderer import ChatRenderer

        self._today = today
        self._renderer = ChatRenderer(self._source, self._special_tokens, self._rules.loss == "all", today)

    def _render(self, row: dict[str, Any] | str) -> "ChatText":
        if isinstance(row, str):
            raise BadConversation(row)
        chat = self._renderer.render(row)
        if chat.fault and not self._rules.allow_dropped:
            raise BadConversation(
                f"would not be learned as it is: the chat template {chat.fault}. Pass another template= (--template), "
                "such as one that TRL ships for training, or accept this with allow_dropped=True (--allow-dropped)."
            )
        return chat
