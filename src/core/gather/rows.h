// What a gather reads, and what its copies are given.
#pragma once

#include <algorithm>

#include "base/memory.h"
#include "gather/even_lists.h"
#include "gather/program.h"
#include "parquet/leaf.h"

namespace rowfeed {

// Consecutive slots of a window. Python sees these as three int64.
struct SlotRange {
  int64_t first, count;
  int64_t begins_document;
};

// Decoded rows, in a window or a row store. A sample is one row, unless `sample_edges` gives it a list of ranges.
struct Window {
  Shared<const Byte> memory;
  std::vector<size_t> blocks;  // offsets
  size_t rows;
  Shared<const int64_t> sample_edges;  // [samples + 1], among the ranges
  Shared<const SlotRange> ranges;
  Shared<const int64_t> sample_numbers;  // in the dataset
  // Ascending slots, from 0 to `rows`, between which rows are neighbours. There is a list for each kind of run.
  std::vector<Shared<const int64_t>> run_edges;
  std::vector<EvenLists> even_lists;  // none, or one for each pair of blocks

  size_t samples() const { return sample_edges.empty() ? rows : sample_edges.size() - 1; }

  std::span<const SlotRange> ranges_of(int32_t sample) const {
    const int64_t* const edges = &sample_edges[static_cast<size_t>(sample)];
    return {ranges.data() + edges[0], ranges.data() + edges[1]};
  }

  const Byte* values(const Field& field) const {
    return memory.data() + blocks[field.block] + field.place * width_of(field.type);
  }
  const Byte* marks(const Field& field) const { return memory.data() + blocks[field.block + 1] + field.place; }
  const Span* spans(const Field& field) const { return reinterpret_cast<const Span*>(values(field)); }
};

// In a batch's buffer, a string is its offset, with the number of its segment above that. A null is 0.
constexpr int kTextOffsetBits = 43;

// A few rows of one window, and their places in the buffers.
struct Rows {
  static constexpr size_t kMost = 128;

  const Window& window;
  size_t segment;
  size_t count;
  size_t ahead;  // this many more slots follow, for prefetching
  const int32_t* slots;
  const int32_t* samples;    // or null, for the rows of an expansion
  const uint32_t* elements;  // or null. Each row is then one element of its slot's lists.
  const int64_t* targets;    // or null, if they count up from `first_target`
  size_t first_target;

  size_t slot(size_t row) const { return static_cast<size_t>(slots[row]); }
  size_t target(size_t row) const { return targets ? static_cast<size_t>(targets[row]) : first_target + row; }

  Rows part(size_t first, size_t most) const {
    const size_t size = std::min(most, count - first);
    const auto from = [&](auto* all) { return all ? all + first : all; };
    return {window,        segment,        size,          ahead + count - first - size, slots + first,
            from(samples), from(elements), from(targets), first_target + first};
  }
};

// A row that cannot become part of a batch.
struct Fault {
  // BadTokens is a null among tokens, one that no int64 holds, or labels of another length.
  enum class Kind { ChangedValue, Null, WrongLength, BadTokens };

  Kind kind;
  size_t segment = 0, slot = 0, field = 0, buffer = 0;
  // For ChangedValue, the value. For WrongLength, how many values the list has and should have.
  Type type{};
  uint64_t bits = 0;
  size_t length = 0, expected = 0;

  Fault at(size_t in_segment, size_t in_slot, size_t of_field, size_t for_buffer) const {
    return {kind, in_segment, in_slot, of_field, for_buffer, type, bits, length, expected};
  }
};

// A buffer while it is filled.
struct Output {
  Buffer spec;
  Shared<Byte> bytes;
  Shared<int64_t> starts;  // with a layout, each row's first entry, and then their number

  size_t entry_bytes() const { return spec.width * width_of(spec.type); }
  Byte* entry(size_t number) const { return bytes.data() + number * entry_bytes(); }
  size_t start(size_t row) const { return static_cast<size_t>(starts[row]); }

  uint64_t blank_bits() const {
    uint64_t bits = 0;
    std::memcpy(&bits, spec.blank.data(), width_of(spec.type));
    return bits;
  }
};

// What the copies of one gather share.
struct Workbench {
  std::span<const Output> outputs;
  Scratch picked, picked_marks, cleaned, presence, converted, converted_mask, stage, mask_stage, finished, constants;
  // The transposed bands of the current rows: each one's block, and its columns.
  std::vector<std::pair<size_t, const Byte*>> columns;
  const int32_t* columns_start = nullptr;  // the slot of their first row
  Scratch transposed, ramp;
  size_t ramp_length = 0;
};

void transpose_bands(const std::vector<Field>& bands, const Rows& rows, Workbench& bench);
void copy(const MatrixCopy& matrix, const Rows& rows, Workbench& bench);
void copy(const ListCopy& list, const Rows& rows, Workbench& bench);
void copy(const ListPresence& presence, const Rows& rows, Workbench& bench);
void copy(const PackedCopy& packed, const Rows& rows, Workbench& bench);

}  // namespace rowfeed
