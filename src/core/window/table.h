// What the decoder knows of the fields that a loader reads from one table.
#pragma once

#include <map>
#include <unordered_map>

#include "parquet/chunk_reader.h"

namespace rowfeed {

// Fields that are decoded together: a band of scalars, which lie side by side in rows, or the spans of one list.
struct Block {
  size_t first_field, fields;
  size_t width;  // of a value
  bool is_list;
  bool has_marks;  // for scalars, in a band of their own

  size_t stride() const { return is_list ? sizeof(Span) : fields * width; }
};

struct Table {
  // Rows from `first` on, counted over all row groups, whose values lie in memory just as a window holds them.
  struct HeldValues {
    size_t first;
    Shared<const Byte> values;
  };

  std::vector<Block> blocks;
  std::vector<std::vector<std::optional<Leaf>>> leaves;  // [schemas][fields]
  Shared<const Chunk> chunks;                            // [groups, fields]
  Shared<const bool> is_direct;                          // [groups, fields]
  Shared<const int64_t> group_schemas;
  Shared<const int64_t> group_edges;  // [groups + 1]: each one's first row
  bool is_flat;                       // each slot of a list counts as a row
  bool is_seekable;                   // reading can start anywhere, so ranges need not follow each other
  std::shared_ptr<const Codecs> codecs;
  std::map<size_t, std::vector<HeldValues>> held;  // by field, in ascending order, for tables in memory

  size_t fields() const { return blocks.empty() ? 0 : blocks.back().first_field + blocks.back().fields; }
  size_t rows_of(size_t group) const { return static_cast<size_t>(group_edges[group + 1] - group_edges[group]); }
};

// One lane's bookmarks in the row groups that it reads in slices, and the cache for their pages.
class Bookmarks {
 public:
  Bookmarks(std::shared_ptr<const Table> table, size_t cache_bytes) : table_(std::move(table)), cache_(cache_bytes) {}

  // Begins a window that reads slices of these row groups, and forgets all others.
  void move_on(const std::vector<size_t>& groups);
  // Returns null for a row group that is not read in slices.
  Bookmark* find(size_t group, size_t field);

  const Table& table() const { return *table_; }
  Arena& cache() { return cache_; }
  // The bytes of the cache, and of the streams that were kept although it had no room for them.
  size_t held() const { return cache_.held() + beyond_cache_; }

 private:
  std::shared_ptr<const Table> table_;
  Arena cache_;
  size_t beyond_cache_ = 0;
  std::unordered_map<size_t, std::vector<Bookmark>> groups_;
};

}  // namespace rowfeed
