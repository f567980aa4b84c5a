// A gather program: the buffers of a batch, and the copies that fill them from a window's fields.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "base/numbers.h"

namespace rowfeed {

// How many entries each row of a buffer has, where that follows from the rows' lists.
struct Layout {
  bool is_padded = false;  // each row has as many as the longest of its batch
  size_t length = 0;       // or this many, unless it is 0
  // A padded batch's width is rounded up to a multiple of the first, and then cut at the second unless that is 0.
  size_t multiple_of = 1, max_length = 0;
  size_t least = 0;  // the length of a row that pads the tail
  bool pads_left = false, keeps_last = false;
};

struct Buffer {
  Type type;
  size_t width;             // values in a row, or with a layout in an entry
  std::vector<Byte> blank;  // one value, or `width` of them, for all that is padding
  std::optional<Layout> layout;
  std::optional<size_t> laid_out_as;  // an earlier buffer, whose entries it shares
  std::optional<size_t> rows_from;    // the earlier buffer of an Expansion, whose entries are its rows
};

// Where a window holds a column.
struct Field {
  size_t number;         // among the fields of all blocks, in their order
  size_t block;          // the number of its offset in the window, which that of the marks follows
  size_t place, fields;  // in a band of so many
  Type type;
  bool is_list, is_text, has_marks;

  size_t stride() const { return fields * width_of(type); }
};

// What becomes of a value that is absent.
struct Missing {
  uint64_t fill = 0;        // its bits in the batch
  bool is_refused = false;  // it is a fault
  bool includes_nan = false;

  bool operator==(const Missing&) const = default;
};

// A scalar, or a list of `count` values.
struct Member {
  Field field;
  size_t count;
  Missing missing;
};

// Members side by side.
struct MatrixCopy {
  size_t buffer;
  std::optional<size_t> mask;
  std::vector<Member> members;
  // If these have a value for each column, a row is put together and standardized as float64. So are its fills.
  std::vector<double> means, deviations;
  // The type in which a row is put together, if not the buffer's. The program chooses it.
  std::optional<Type> staged;
};

// A list of any length. The mask of a leaf of a nested column gets its levels.
struct ListCopy {
  size_t buffer;
  std::optional<size_t> mask;
  Field field;
  Missing missing;
  bool has_levels;
};

// Whether each row's list is not null.
struct ListPresence {
  size_t buffer;
  Field field;
};

// A sample's ranges of tokens as one row for a language model. Each field is a band of its own, with a slot for each
// token. A range may have one token more than fits the row, which is the last shifted label.
struct PackedCopy {
  enum class Shows { InputIds, Labels, PositionIds, RowNumber };

  Field tokens;
  std::optional<Field> labels;
  std::vector<Field> loss_masks;
  size_t seq_len;
  bool shifts;
  std::vector<std::pair<Shows, size_t>> buffers;
};

struct Expansion;
using Copy = std::variant<MatrixCopy, ListCopy, ListPresence, PackedCopy, Expansion>;

// Copies that run on the same rows.
struct Program {
  Program() = default;
  // It joins neighbours, and chooses how each copy is done.
  explicit Program(std::vector<Copy> given);

  std::vector<Copy> copies;
  // A field of each band whose columns go to many different buffers. Such a band is transposed first.
  std::vector<Field> transposed;
};

// Turns each sample into several rows, and runs a program on those. Its buffer has a bool for each, which is false for
// padding.
struct Expansion {
  enum class Of {
    Ranges,      // the rows of the sample's ranges
    Neighbours,  // the rows at `offsets`, which stop at the window's `runs`th list of edges
    Elements,    // the elements of the program's list fields. An element has as many values as its member counts.
  };

  size_t buffer;
  Of of;
  Program program;
  std::vector<int64_t> offsets;
  size_t runs;
};

}  // namespace rowfeed
