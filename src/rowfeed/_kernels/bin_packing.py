"""Divides documents among few rows of a fixed length.

Rows are made one at a time. Each begins with the longest document that is left, as those are the hardest to place.
While there is much room, it takes documents in their order, which leaves lengths of all kinds for later rows.
The rest of the room is a small subset-sum problem, which is solved exactly over the next few documents that fit.
Best fit decreasing, the usual choice, leaves several percent empty when no document is short enough for its gaps.

Saved states stand for these rows: any change to the result needs a new name for the packing.
"""

import numpy as np

from rowfeed._kernels.compiler import helper, kernel
from rowfeed._kernels.packing import PASSAGE
from rowfeed._kernels.tables import Array

_CANDIDATES = 64
# Room for more than this many of the longest document is filled without a search.
_MUCH_ROOM = 4
# A document that leaves at most this fraction of a row empty fits well enough.
_SNUG = 256
_WAITING = -1
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def cut_passages(edges: Array, seq_len: int, truncates: bool) -> Array:
    """Return the passages of the documents between these edges. One that fits a row is a single passage."""
    passages = np.empty(len(edges) + (0 if truncates else int(edges[-1] - edges[0]) // seq_len), PASSAGE)
    return passages[: cut_documents(edges, seq_len, truncates, passages)]


def assign_rows(passages: Array, seq_len: int) -> int:
    """Set each passage's row and its offset there, and return the number of rows.

    Rows are numbered in the order of their first passages, and a row's passages keep their order.
    """
    # [candidates + 1, words]: bit n of line i says that some of the first i candidates have n tokens together.
    sums = np.empty((_CANDIDATES + 1, seq_len // 64 + 1), np.uint64)
    scratch = np.empty((5, max(len(passages), _DIGITS, _CANDIDATES)), np.int64)
    count: int = pack_rows(passages, seq_len, sums, *scratch)
    return count


@kernel
def cut_documents(edges: Array, seq_len: int, truncates: bool, passages: Array) -> int:
    count = 0
    for document in range(len(edges) - 1):
        start, stop = edges[document], edges[document + 1]
        for first in range(start, min(stop, start + 1) if truncates else stop, seq_len):
            passages[count]["start"], passages[count]["count"] = first, min(stop - first, seq_len)
            count += 1
    return count


@kernel
def pack_rows(
    passages: Array, seq_len: int, sums: Array, lengths: Array, rows: Array, order: Array, spare: Array, counts: Array
) -> int:
    lengths = lengths[: len(passages)]
    for document in range(len(lengths)):
        lengths[document], rows[document], order[document] = passages[document]["count"], _WAITING, document
    shift = 0
    while seq_len >> shift:
        _sort_by_digit(lengths, shift, order, spare, counts)
        order, spare, shift = spare, order, shift + _DIGIT_BITS
    _fill_rows(lengths, seq_len, order, rows, spare[:_CANDIDATES], sums)
    numbers, filled, count = order, spare, 0
    for row in range(len(lengths)):
        numbers[row], filled[row] = _WAITING, 0
    for document in range(len(lengths)):
        row = rows[document]
        if numbers[row] == _WAITING:
            numbers[row] = count
            count += 1
        passages[document]["row"], passages[document]["offset"] = numbers[row], filled[row]
        filled[row] += lengths[document]
    return count


@helper
def _sort_by_digit(lengths: Array, shift: int, order: Array, result: Array, places: Array) -> None:
    """Make one pass of a radix sort that puts the longest first."""
    for digit in range(_DIGITS):
        places[digit] = 0
    for length in lengths:
        places[length >> shift & _DIGITS - 1] += 1
    place = 0
    for digit in range(_DIGITS - 1, -1, -1):
        places[digit], place = place, place + places[digit]
    for at in range(len(lengths)):
        digit = lengths[order[at]] >> shift & _DIGITS - 1
        result[places[digit]] = order[at]
        places[digit] += 1


@helper
def _fill_rows(lengths: Array, seq_len: int, longest_first: Array, rows: Array, candidates: Array, sums: Array) -> None:
    row, first_waiting = 0, 0
    for place in range(len(lengths)):
        longest = longest_first[place]
        if rows[longest] != _WAITING:
            continue
        rows[longest], room = row, seq_len - lengths[longest]
        while first_waiting < len(lengths):
            if rows[first_waiting] == _WAITING:
                if room <= _MUCH_ROOM * lengths[longest]:
                    break
                rows[first_waiting] = row
                room -= lengths[first_waiting]
            first_waiting += 1
        if room < 2 * lengths[longest]:
            # One long document is better than several short ones, which are worth more in later rows.
            for later in range(place, len(lengths)):
                other = longest_first[later]
                if rows[other] == _WAITING and lengths[other] <= room:
                    if room - lengths[other] <= seq_len // _SNUG:
                        rows[other] = row
                        room -= lengths[other]
                    break
        if room and first_waiting < len(lengths):
            _fill_room(lengths, rows, row, room, first_waiting, candidates, sums)
        row += 1


@helper
def _fill_room(lengths: Array, rows: Array, row: int, room: int, first: int, candidates: Array, sums: Array) -> None:
    """Put into a row those of the next waiting documents that come nearest to filling its room."""
    words, count = room // 64 + 1, 0
    for word in range(words):
        sums[0, word] = word == 0
    for document in range(first, len(lengths)):
        if rows[document] == _WAITING and lengths[document] <= room:
            _add_length(sums, count, words, lengths[document])
            candidates[count] = document
            count += 1
            if count == len(candidates) or _has_sum(sums, count, room):
                break
    total = room
    while not _has_sum(sums, count, total):
        total -= 1
    for line in range(count - 1, -1, -1):
        if not _has_sum(sums, line, total):
            rows[candidates[line]] = row
            total -= lengths[candidates[line]]


@helper
def _add_length(sums: Array, line: int, words: int, length: int) -> None:
    """Make the next line: the sums of this one, each with and without `length`."""
    skipped, shift, carry = length // 64, np.uint64(length % 64), np.uint64(0)
    for word in range(skipped):
        sums[line + 1, word] = sums[line, word]
    for word in range(skipped, words):
        lower = sums[line, word - skipped]
        sums[line + 1, word] = sums[line, word] | lower << shift | carry
        # In two steps, since a shift by 64 is undefined.
        carry = lower >> np.uint64(1) >> (np.uint64(63) - shift)


@helper
def _has_sum(sums: Array, line: int, total: int) -> bool:
    found: bool = sums[line, total // 64] >> np.uint64(total % 64) & np.uint64(1) != 0
    return found
