"""`rowfeed.tokenize_chat`, which turns conversations into ids and labels."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._datasets.job_output import Record
from rowfeed._errors import DataError, warn
from rowfeed._formats.text import check_encoding
from rowfeed._jobs.job import Summary
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.tokenize.job import input_columns, run_tokenizing
from rowfeed._jobs.tokenize.sources import open_source
from rowfeed._jobs.tokenize.spans import Batch
from rowfeed._jobs.tokenize.writers import IDS_COLUMN, LABELS_COLUMN, Tokenized
from rowfeed._runtime.arguments import one_of
from rowfeed._storage.listing import PathLike
from rowfeed._text.chat.labels import TokenLocator, in_bytes
from rowfeed._text.chat.messages import BadConversation, Range, loses_calls, to_conversation
from rowfeed._text.chat.sources import TemplateSource, find_templates, load_chat_tokenizer
from rowfeed._text.texts import Texts
from rowfeed._text.tokenizer import Tokenizer, open_tokenizer

_TRIED_FIRST = 256
_IGNORED = -100


def tokenize_chat(
    source: Any,
    output: PathLike,
    tokenizer: Any,
    *,
    column: str = "messages",
    loss: str = "assistant",
    template: str | os.PathLike[str] | None = None,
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
            `messages`, `conversations` is read, or else `prompt` and `completion`.
        loss: `"assistant"` labels only the assistant's turns, and `"all"` every token.
        template: This Jinja text, or the file that holds it, is used in place of the tokenizer's own chat template.

    Returns:
        A summary, with `complete` and `totals` of documents, tokens, labels, and `unlabelled` conversations.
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
    columns = replace(input_columns(column, keep, _ChatEncoder.list_columns), is_chat=True)
    tokenizer = load_chat_tokenizer(tokenizer)
    # Worker processes choose and check a back end for themselves.
    opened = open_tokenizer(tokenizer, backend, lazy=True)
    encoder = _ChatEncoder(find_templates(tokenizer, template), loss, opened.reference.special_tokens, date.today())
    conversations = open_source(source, output, columns, False, check_encoding(encoding), options)
    # Most mistakes show at once. They then leave no folder behind, which would refuse the repaired call.
    if first := conversations.first_batch():
        encoder.render(replace(first, chats=first.chats[:_TRIED_FIRST]), Counter())
    summary = run_tokenizing(conversations, output, opened, encoder, options)
    if unlabelled := summary.totals.get("unlabelled"):
        warn(
            f"{unlabelled:,} of {summary.totals['documents']:,} conversations have nothing to learn: they have no "
            f"turn with the role 'assistant', so all their labels are {_IGNORED}. Remove them, or check their roles."
        )
    if lost := summary.totals.get("lost_calls"):
        warn(
            f"In {lost:,} of {summary.totals['documents']:,} conversations, the chat template leaves out the tool "
            "calls, so the model would not learn them. Pass a template= (--template) that writes `tool_calls`."
        )
    return summary


class _ChatEncoder:
    format = "parquet"
    list_columns = (IDS_COLUMN, LABELS_COLUMN)
    releases_gil = False

    def __init__(self, source: TemplateSource, loss: str, special_tokens: list[str], today: date) -> None:
        self._source, self._loss, self._special_tokens = source, loss, special_tokens
        self._locator: TokenLocator | None = None
        self._compile(today)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ChatEncoder, (self._source, self._loss, self._special_tokens, self._today)

    def settings(self, tokenizer: Tokenizer) -> Record:
        text = json.dumps(asdict(self._source), sort_keys=True)
        # Some templates write the date, so a job that goes on another day must still use its first.
        dated = {"date": self._today.isoformat()} if "strftime_now" in text else {}
        return {"template": hashlib.sha256(text.encode()).hexdigest()[:32], "loss": self._loss, **dated}

    def resume(self, settings: Record) -> None:
        if "date" in settings:
            self._compile(date.fromisoformat(settings["date"]))

    def counts(self) -> Counter[str]:
        return Counter(documents=0, tokens=0, labels=0, unlabelled=0, text_bytes=0)

    def render(self, batch: Batch, counts: Counter[str]) -> list[tuple[bytes, list[Range]]]:
        """Return each conversation's text, and the ranges of its bytes that are to be learned."""
        rendered = []
        for row, chat in enumerate(batch.chats):
            try:
                rendered.append(self._render(chat, counts))
            except BadConversation as error:
                raise DataError(f"{batch.place(row)} {error}") from None
            except UnicodeEncodeError:
                raise DataError(
                    f"{batch.place(row)} is not valid UTF-8. Repair it, or give the file's encoding (--encoding)."
                ) from None
        return rendered

    def encode(self, batch: Batch, tokenizer: Tokenizer, counts: Counter[str]) -> Tokenized:
        rendered = self.render(batch, counts)
        texts = Texts.of(text for text, _ in rendered)
        # The template writes the special tokens itself.
        ids, offsets = tokenizer.encode(texts, special_tokens=False)
        labels = ids.astype(np.int32)
        if self._loss == "assistant":
            self._locator = self._locator or TokenLocator(tokenizer.reference)
            labels[~self._locator.overlapping(ids, offsets, texts, [ranges for _, ranges in rendered])] = _IGNORED
        learned = np.diff(np.searchsorted(np.flatnonzero(labels != _IGNORED), offsets))  # [conversations]
        counts.update(documents=len(texts), tokens=len(ids), text_bytes=len(texts.data))
        counts.update(labels=int(learned.sum()), unlabelled=int((learned == 0).sum()))
        return Tokenized(ids, offsets, batch.kept, labels)

    def _compile(self, today: date) -> None:
        # Imported here, so that `from rowfeed import *` works without Jinja.
        from rowfeed._text.chat.template import ChatTemplate
        from rowfeed._text.chat.turns import TurnFinder

        source, self._today = self._source, today
        compiled = {
            text: ChatTemplate(text, source.special_tokens, today) for text in {source.default, source.with_tools}
        }
        ends = [*self._special_tokens, *source.special_tokens.values()]
        self._templates = {text: (template, TurnFinder(template, ends)) for text, template in compiled.items()}

    def _render(self, row: dict[str, Any], counts: Counter[str]) -> tuple[bytes, list[Range]]:
        conversation = to_conversation(row)
        template, turns = self._templates[self._source.with_tools if conversation.tools else self._source.default]
        rendered = template.render(conversation)
        if loses_calls(conversation, rendered.text):
            counts["lost_calls"] += 1
        ranges = turns.assistant_text(conversation, rendered) if self._loss == "assistant" else []
        return rendered.text.encode(), in_bytes(rendered.text, ranges)
