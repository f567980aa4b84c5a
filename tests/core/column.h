// Reads the first column of a Parquet file in memory, as the Python side would have the core do.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "window/fill.h"

#define CHECK(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "%s:%d: %s is false\n", __FILE__, __LINE__, #condition), std::abort()))

namespace rowfeed::checks {

// An input starts with this many bytes that choose how to read the file after them.
constexpr size_t kPlanBytes = 8;

// It gives the same numbers with every compiler.
struct Random {
  uint64_t state;
  size_t below(size_t limit) { return mix(state += kGolden) % limit; }
};

// What the window makes of the column.
enum class Form { Levels, Presence, Filled, NoNulls, Cast, Categories, Flat, Lengths, Shaped, Count };

template <class T>
Shared<const T> shared(std::vector<T> values) {
  const auto kept = std::make_shared<const std::vector<T>>(std::move(values));
  return {*kept, kept};
}

const std::shared_ptr<const Codecs>& codecs();

// A fill that has not run yet, and what is needed to read its window.
struct Filling {
  std::shared_ptr<Fill> fill;
  Fill::Destination window;
  std::vector<size_t> rows;  // in the table, for each slot
  std::shared_ptr<std::atomic<bool>> has_failed;
};

class Column {
 public:
  // A band has `copies` of a column of scalars. Returns nothing for a file that is damaged, or too large to be quick.
  static std::optional<Column> open(Bytes file, Form form, size_t copies, size_t cache_bytes);

  const Table& table() const { return bookmarks_->table(); }
  std::vector<RowRange> whole() const;
  // It numbers the ranges' slots. The window is the same each time.
  Filling start(std::vector<RowRange> ranges);
  // Returns each row with the FNV-1a hash of its slots, or nothing if the decoder gave up. A slot is its mark, and then
  // its value if that is present.
  std::optional<std::vector<std::pair<size_t, uint64_t>>> read(std::vector<RowRange> ranges);

 private:
  uint64_t hash_of(const Fill::Destination& window, size_t slot) const;

  std::shared_ptr<File> file_;
  std::shared_ptr<Bookmarks> bookmarks_;
  std::shared_ptr<Decoders> decoders_ = std::make_shared<Decoders>(SIZE_MAX);
};

// Reads an input whole and then in slices, and aborts if the two disagree. Returns each row's hash if all were read.
std::optional<std::vector<uint64_t>> read_both_ways(Bytes input, bool is_sound);

void check_threads(Bytes counting, Bytes counting_lists);

}  // namespace rowfeed::checks
