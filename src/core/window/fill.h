// Fills a window with some rows of a table.
//
// One range of rows in one block is decoded at a time. Those of one row group and block share their chunks' bookmarks,
// so they make one task, in which they follow each other. All tasks may run side by side.
#pragma once

#include "base/pool.h"
#include "window/decoders.h"
#include "window/table.h"

namespace rowfeed {

// Consecutive rows of a row group.
struct Run {
  int64_t start, stop;

  size_t first() const { return static_cast<size_t>(start); }
  size_t size() const { return static_cast<size_t>(stop - start); }
};

// Rows of one row group, which go to a window's slots from `slot` on.
struct RowRange {
  size_t group, file, slot;
  Run extent;
  Shared<const Run> picks;  // the wanted rows of the extent, in ascending order; empty for all

  std::span<const Run> runs() const { return picks.empty() ? std::span(&extent, 1) : picks.first(picks.size()); }
};

// Why the direct decoder has left a chunk to its caller.
enum class Problem { NotDirect, Unsupported, Damaged, Unreadable, UnexpectedNull };

// The values and any marks of a range's picked rows, as a window holds them.
struct Scalars {
  Shared<const Byte> values, marks;
};

class Fill : public Work {
 public:
  // Gets a range's number, a field, and the problem with its message. It returns the scalars, or nothing if it has put
  // lists into the window itself or has noted a failure.
  using Fallback = std::function<std::optional<Scalars>(size_t, size_t, Problem, const std::string&)>;

  struct Destination {
    std::shared_ptr<Arena> arena;
    std::vector<size_t> blocks;  // for each block, the offsets of its values and of its marks
  };

  Fill(std::shared_ptr<Bookmarks> bookmarks, std::shared_ptr<Decoders> decoders, Destination window,
       std::vector<RowRange> ranges, std::vector<std::shared_ptr<File>> files, Fallback fallback);

  size_t tasks() const override { return tasks_.size(); }
  bool advance(size_t task) override;
  // Does one step of a task on this thread, for a caller that schedules them itself.
  void decode_now(size_t range, size_t block);

  size_t bytes_read() const { return bytes_read_; }
  struct LargestPage {
    size_t size = 0, group = 0, field = 0;
  };
  // Of those for which a decoder had to grow.
  LargestPage largest_page() const;

 private:
  class Step;

  struct Task {
    size_t block;
    std::span<const size_t> ranges;  // the numbers of those that are left
  };

  void decode(size_t range, size_t block);

  std::shared_ptr<Bookmarks> bookmarks_;
  const Table& table_;
  std::shared_ptr<Decoders> decoders_;
  Destination window_;
  std::vector<RowRange> ranges_;
  std::vector<std::shared_ptr<File>> files_;
  std::vector<std::atomic<size_t>> steps_left_;  // for each file, after which it is closed
  Fallback fallback_;
  std::vector<size_t> by_group_;
  std::vector<Task> tasks_;

  std::atomic<size_t> bytes_read_ = 0;
  mutable std::mutex mutex_;
  LargestPage largest_page_;
};

}  // namespace rowfeed
