"""Fills a lane's windows with rows of a table."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from rowfeed._columns.fields import Block
from rowfeed._datasets.selection import Selection
from rowfeed._datasets.table import ColumnReader
from rowfeed._engine import fallback
from rowfeed._engine.cursors import Cursors
from rowfeed._engine.forecast import Forecast
from rowfeed._engine.tasks import TaskPlanner
from rowfeed._engine.window import RowRange, Window
from rowfeed._engine.workspace import Workspace
from rowfeed._errors import DataError
from rowfeed._kernels.tables import Array
from rowfeed._parquet.direct import Decoder, Undecoded
from rowfeed._parquet.leaves import DirectLeaves
from rowfeed._runtime.threads import Later, Task
from rowfeed._runtime.turns import end_turn
from rowfeed._storage.files import Handle
from rowfeed._storage.prefetch import Ticket


@dataclass(frozen=True)
class TableFields:
    """What all lanes know of the fields that they read from one table."""

    selection: Selection
    blocks: Sequence[Block]
    leaves: DirectLeaves
    planner: TaskPlanner
    names: tuple[str, ...]  # of the fields


@dataclass(frozen=True)
class _DecodeCall:
    """Tasks for one call of the direct decoder, and the range and the block of each."""

    tasks: Array
    work: list[tuple[RowRange, Block]]
    ticket: Ticket | None


class TableFiller:
    """Fills one lane's windows, one after the other."""

    def __init__(self, fields: TableFields, workspace: Workspace, cache_bytes: int) -> None:
        self._fields, self._workspace, self._tally = fields, workspace, workspace.tally
        self._index, self._cursors = fields.leaves.index, Cursors(len(fields.names), cache_bytes)
        self._reader = ColumnReader(fields.selection.table, workspace.cursors)
        self._forecast = None if self._index.is_local else Forecast(fields.leaves, self._cursors, workspace.prefetcher)

    @property
    def held(self) -> int:
        return self._cursors.cache.held

    def plan(self, window: Window, planned: list[RowRange]) -> list[Task]:
        """Return the work that decodes these rows, which are numbered among the selected ones."""
        blocks, planner, forecast = self._fields.blocks, self._fields.planner, self._forecast
        most = max(1, self._workspace.scratch_bytes // max(planner.scratch_row_bytes, 1))
        ranges = [
            part
            for whole in self._in_files(window, planned)
            for part in whole.split(min(most, forecast.most_rows(whole.group, blocks)) if forecast else most)
        ]
        if not ranges:
            return []
        continued = {each.group for each in window.ranges if each.start}
        self._reader.keep_only(continued)
        tasks, order, chains = planner.tasks(
            window, ranges, self._cursors.move_on([each.group for each in ranges], continued)
        )
        work = [(ranges[number // len(blocks)], blocks[number % len(blocks)]) for number in order.tolist()]
        needs = forecast.needs(work, continued) if forecast else []
        fetched = forecast.shares(needs) if forecast else 0
        self._tally.add("decoder", (self._fields.names, None), len(ranges))
        result: list[Task] = []
        for cuts in planner.calls(tasks, order, chains, self._workspace.threads, fetched):
            tickets = forecast.fetch(needs, cuts) if forecast else [None] * len(cuts)
            calls = (_DecodeCall(tasks[cut], work[cut], ticket) for cut, ticket in zip(cuts, tickets, strict=True))
            result.append(partial(self._follow, window, deque(calls)))
        return result

    def close(self) -> None:
        self._reader.keep_only(())

    def _in_files(self, window: Window, planned: list[RowRange]) -> Iterator[RowRange]:
        """Yield the ranges with the row numbers of the files, and note them in the window."""
        for each in planned:
            try:
                selected = self._fields.selection.selected(each.group, each.start, each.stop)
            except DataError as error:
                window.ranges.append(each)
                window.failures.append((each, error))
                continue
            if selected is not None:
                picks = window.new_picks(each.rows)
                picks[:] = selected if each.picks is None else selected[each.picks - each.start]
                each = RowRange.of(each.group, picks, each.slot)
            window.ranges.append(each)
            yield each

    def _follow(self, window: Window, calls: deque[_DecodeCall]) -> Later | None:
        """Make the next call if its bytes have arrived, and give the thread back until the one after it can be made."""
        try:
            ticket = calls[0].ticket
            if ticket is None or ticket.arrived.done():
                with ticket.in_use() if ticket else nullcontext():
                    self._tally.time("decode", self._run, window, call := calls.popleft())
                if ticket and self._forecast:
                    self._forecast.learn({rows[:3] for rows, _ in call.work}, ticket.reads)
        except BaseException:
            self._workspace.prefetcher.release(call.ticket for call in calls if call.ticket)
            raise
        if not calls:
            return None
        return Later(calls[0].ticket.arrived if calls[0].ticket else None, partial(self._follow, window, calls))

    def _run(self, window: Window, call: _DecodeCall) -> None:
        with ExitStack() as opened:
            decoder = opened.enter_context(self._workspace.decoder())
            opened.callback(self._note_largest_page, decoder)
            handles, unopened = dict[int, Handle](), dict[int, str]()
            for number, group in dict(call.tasks[["file", "group"]].tolist()).items():
                file = self._index.file_of(group)
                try:
                    handles[number] = opened.enter_context(closing(file.store.open(file)))
                except OSError as error:
                    unopened[number] = f"it cannot be read: {error}. Restore the file."
                except DataError as error:
                    unopened[number] = str(error)
            for left in decoder.run(call.tasks, self._fields.leaves, handles, window.arena, self._cursors.cache):
                reason = left.reason or DataError(unopened[call.tasks[left.task]["file"]])
                self._finish(window, call, decoder, left._replace(reason=reason))

    def _finish(self, window: Window, call: _DecodeCall, decoder: Decoder, left: Undecoded) -> None:
        """Give PyArrow a chunk that the direct decoder left, or else note its failure."""
        (rows, block), task = call.work[left.task], call.tasks[left.task]
        field = block.fields[place := left.field - block.first_field]
        self._tally.add("decoder", ((field.name,), None), -1)
        end_turn()
        with _noting_failure(window, rows, partial(self._index.error, rows.group, field.name)):
            if isinstance(left.reason, DataError):
                raise left.reason
            self._tally.add("decoder", ((field.name,), left.reason), 1)
            if block.is_list:
                fallback.fill_lists(self._reader, window, rows, block)
            else:
                values, marks = decoder.column(task, place, field.dtype), decoder.marks(task, place)
                fallback.fill_scalars(self._reader, window.arena, rows, field, values, marks if block.marks else None)

    def _note_largest_page(self, decoder: Decoder) -> None:
        size, group, field = decoder.largest_page
        if size > self._workspace.largest_page[0]:
            self._workspace.largest_page = size, f"column {self._fields.names[field]!r} of {self._index.file_of(group)}"


@contextmanager
def _noting_failure(window: Window, rows: RowRange, located: Callable[[str], DataError]) -> Iterator[None]:
    try:
        yield
    except (DataError, pa.ArrowException) as error:
        failure = located(str(error))
        failure.__cause__ = error.__cause__
        window.failures.append((rows, failure))
