// Divides documents among few rows of a fixed length.
//
// Rows are made one at a time. Each begins with the longest document that is left, as those are the hardest to place.
// While there is much room, it takes documents in their order, which leaves lengths of all kinds for later rows. The
// rest of the room is a small subset-sum problem, which is solved exactly over the next few documents that fit. Best
// fit decreasing, the usual choice, leaves several percent empty when no document is short enough for its gaps.
//
// Saved states stand for these rows: any change to the result needs a new name for the packing.
#pragma once

#include "base/bytes.h"

namespace rowfeed {

// Writes each document's row, and returns the number of rows. They are numbered in the order of their first documents.
size_t pack_rows(std::span<const int64_t> lengths, int64_t seq_len, std::span<int64_t> rows);

}  // namespace rowfeed
