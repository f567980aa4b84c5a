#include "window/fill.h"

#include <numeric>

#include "base/transpose.h"
#include "base/writer.h"

namespace rowfeed {
namespace {

// Where picks come more often than once in this many rows, it is quicker to decode all and then choose.
constexpr size_t kRowsWorthASeek = 128;

// An odd number of cache lines between columns spares the cache's sets.
size_t column_stride(size_t bytes) { return (round_up(bytes, kCacheLine) / kCacheLine | 1) * kCacheLine; }

// Turns decoded columns into the rows of a band.
void write_band(const Byte* columns, size_t stride, size_t fields, size_t rows, size_t width, Byte* band) {
  const size_t row_bytes = fields * width, step = LineWriter::kPiece / kCacheLine;
  LineWriter writer(band);
  for (size_t row = 0; row < rows; row += step) {
    const size_t count = std::min(step, rows - row);
    transpose(columns + row * width, stride, writer.room(count * row_bytes), row_bytes, fields, count, width);
  }
}

void copy_at(const Byte* from, std::span<const uint32_t> places, size_t first, size_t width, Byte* to) {
  with_word(width, [&]<class Word>(Word) {
    const Byte* const source = from;
    Byte* target = to;
    for (const size_t place : places) {
      store(target, load<Word>(source + (place - first) * sizeof(Word)));
      target += sizeof(Word);
    }
  });
}

}  // namespace

// Decodes one range in one block.
class Fill::Step {
 public:
  Step(Fill& fill, size_t range, size_t block)
      : fill_(fill),
        table_(fill.table_),
        number_(range),
        range_(fill.ranges_.at(range)),
        block_(table_.blocks.at(block)),
        decoder_(*fill.decoders_),
        band_(fill.window_.arena->data() + fill.window_.blocks[2 * block] + range_.slot * block_.stride()),
        marks_band_(fill.window_.arena->data() + fill.window_.blocks[2 * block + 1] + range_.slot * block_.fields) {
    for (const Run& run : range_.runs()) rows_ += run.size();
  }

  ~Step() { fill_.bytes_read_ += std::exchange(decoder_->bytes_read, 0); }

  void run() {
    if (block_.is_list) return read_lists();
    if (block_.fields == 1)
      return read_column(block_.first_field, band_, block_.has_marks ? marks_band_ : nullptr, true);
    const size_t stride = column_stride(rows_ * block_.width),
                 marks_stride = block_.has_marks ? column_stride(rows_) : 0;
    Byte* const columns = decoder_->columns.room(block_.fields * (stride + marks_stride));
    Byte* const marks = columns + block_.fields * stride;
    for (size_t place = 0; place < block_.fields; ++place) {
      read_column(block_.first_field + place, columns + place * stride,
                  block_.has_marks ? marks + place * marks_stride : nullptr, false);
    }
    write_band(columns, stride, block_.fields, rows_, block_.width, band_);
    if (block_.has_marks) write_band(marks, marks_stride, block_.fields, rows_, 1, marks_band_);
  }

 private:
  void read_lists() {
    read_or_leave(block_.first_field, [&](ChunkReader& reader, const Leaf&) {
      auto* spans = reinterpret_cast<Span*>(band_);
      for (const Run& run : range_.runs()) {
        reader.seek(run.first());
        reader.read_lists({spans, run.size()});
        spans += run.size();
      }
    });
  }

  void read_column(size_t field, Byte* values, Byte* marks, bool is_in_window) {
    if (const auto held = table_.held.find(field); held != table_.held.end()) {
      if (marks) std::memset(marks, 1, rows_);
      return copy_held(held->second, values);
    }
    const auto given = read_or_leave(field, [&](ChunkReader& reader, const Leaf& leaf) {
      // Text is always read by runs, so that no string is kept that is not wanted.
      const bool has_many_runs =
          range_.picks.size() * kRowsWorthASeek > range_.extent.size() && range_.picks.size() > 1;
      if (leaf.type && has_many_runs) return read_and_choose(reader, values, marks);
      size_t done = 0;
      for (const Run& run : range_.runs()) {
        reader.seek(run.first());
        reader.read_scalars(run.size(), values + done * block_.width, marks ? marks + done : nullptr, is_in_window);
        done += run.size();
      }
    });
    if (!given) return;
    require(given->values.size() == rows_ * block_.width && (!marks || given->marks.size() == rows_),
            "The fallback has returned another number of rows.");
    stream_or_copy(values, given->values, is_in_window);
    if (marks) stream_or_copy(marks, given->marks, is_in_window);
  }

  static void stream_or_copy(Byte* to, Bytes from, bool streams) {
    if (streams) {
      stream(to, from.data(), from.size());
    } else {
      std::memcpy(to, from.data(), from.size());
    }
  }

  void read_and_choose(ChunkReader& reader, Byte* values, Byte* marks) {
    if (picked_.empty()) {
      picked_.reserve(rows_);
      for (const Run& run : range_.picks) {
        for (int64_t row = run.start; row < run.stop; ++row)
          picked_.push_back(static_cast<uint32_t>(row - range_.extent.start));
      }
    }
    constexpr size_t kRows = 2048;
    alignas(kCacheLine) Byte all_values[kRows * sizeof(uint64_t)], all_marks[kRows];
    for (auto next = picked_.begin(); next != picked_.end();) {
      const size_t first = *next, done = static_cast<size_t>(next - picked_.begin());
      const std::span chosen(
          next, std::lower_bound(next, next + std::min<ptrdiff_t>(picked_.end() - next, kRows), first + kRows));
      reader.seek(range_.extent.first() + first);
      reader.read_scalars(chosen.back() + 1 - first, all_values, marks ? all_marks : nullptr, false);
      copy_at(all_values, chosen, first, block_.width, values + done * block_.width);
      if (marks) copy_at(all_marks, chosen, first, 1, marks + done);
      next += std::ssize(chosen);
    }
  }

  void copy_held(const std::vector<Table::HeldValues>& parts, Byte* values) const {
    const auto before = static_cast<size_t>(table_.group_edges[range_.group]);
    for (const Run& run : range_.runs()) {
      for (size_t row = before + run.first(), stop = row + run.size(); row < stop;) {
        const auto& part = *std::prev(std::ranges::upper_bound(parts, row, {}, &Table::HeldValues::first));
        const size_t skipped = (row - part.first) * block_.width;
        require(skipped < part.values.size(), "The values in memory have a gap.");
        const size_t size = std::min((stop - row) * block_.width, part.values.size() - skipped);
        values = std::copy_n(part.values.data() + skipped, size, values);
        row += size / block_.width;
      }
    }
  }

  // Lets `read` use a reader of the field's chunk. If that cannot be done, it returns what the fallback does.
  template <class Read>
  std::optional<Scalars> read_or_leave(size_t field, Read&& read) {
    const size_t at = range_.group * table_.fields() + field;
    const auto& leaf = table_.leaves[static_cast<size_t>(table_.group_schemas[range_.group])][field];
    if (!leaf || !table_.is_direct[at]) return fill_.fallback_(number_, field, Problem::NotDirect, "");
    Bookmark* const bookmark = fill_.bookmarks_->find(range_.group, field);
    const size_t largest = decoder_->largest();
    std::optional<std::pair<Problem, std::string>> problem;
    try {
      ChunkReader reader({*fill_.files_[range_.file], table_.chunks[at], *leaf, table_.rows_of(range_.group),
                          table_.is_flat, *table_.codecs, *decoder_, *fill_.window_.arena, bookmark,
                          &fill_.bookmarks_->cache()});
      read(reader, *leaf);
      reader.finish();
    } catch (const Unsupported& error) {
      problem = {Problem::Unsupported, error.what()};
    } catch (const Damaged& error) {
      problem = {Problem::Damaged, error.what()};
    } catch (const Unreadable& error) {
      problem = {Problem::Unreadable, error.what()};
    } catch (const UnexpectedNull&) {
      problem = {Problem::UnexpectedNull, ""};
    }
    if (const size_t size = decoder_->largest(); size > largest) {
      const std::lock_guard lock(fill_.mutex_);
      if (size > fill_.largest_page_.size) fill_.largest_page_ = {size, range_.group, field};
    }
    return problem ? fill_.fallback_(number_, field, problem->first, problem->second) : std::nullopt;
  }

  Fill& fill_;
  const Table& table_;
  size_t number_;
  const RowRange& range_;
  const Block& block_;
  Decoders::Loan decoder_;
  Byte *band_, *marks_band_;
  size_t rows_ = 0;
  std::vector<uint32_t> picked_;  // counted from the extent's start
};

Fill::Fill(std::shared_ptr<Bookmarks> bookmarks, std::shared_ptr<Decoders> decoders, Destination window,
           std::vector<RowRange> ranges, std::vector<std::shared_ptr<File>> files, Fallback fallback)
    : bookmarks_(std::move(bookmarks)),
      table_(bookmarks_->table()),
      decoders_(std::move(decoders)),
      window_(std::move(window)),
      ranges_(std::move(ranges)),
      files_(std::move(files)),
      steps_left_(files_.size()),
      fallback_(std::move(fallback)),
      by_group_(ranges_.size()) {
  require(window_.blocks.size() == 2 * table_.blocks.size(), "The window has other blocks than the table.");
  std::vector<size_t> sliced;
  size_t slots = 0;
  for (const RowRange& range : ranges_) {
    require(range.group < table_.group_schemas.size() && range.file < files_.size(), "There is no such row group.");
    int64_t last = range.extent.start;
    size_t rows = 0;
    for (const Run& run : range.runs()) {
      require(last <= run.start && run.start < run.stop, "The runs of a range must ascend.");
      last = run.stop;
      rows += run.size();
    }
    require(range.extent.start >= 0 && last <= range.extent.stop && range.extent.size() <= UINT32_MAX &&
                static_cast<size_t>(range.extent.stop) <= table_.rows_of(range.group),
            "A range lies outside its row group.");
    if (!table_.is_seekable && rows < table_.rows_of(range.group)) sliced.push_back(range.group);
    slots = std::max(slots, range.slot + rows);
    steps_left_[range.file] += table_.blocks.size();
  }
  for (size_t number = 0; number < table_.blocks.size(); ++number) {
    const Block& block = table_.blocks[number];
    const size_t marks = block.has_marks && !block.is_list ? slots * block.fields : 0;
    require(std::max(window_.blocks[2 * number] + slots * block.stride(), window_.blocks[2 * number + 1] + marks) <=
                window_.arena->memory().size(),
            "A block lies outside the window.");
  }
  bookmarks_->move_on(sliced);

  // The row groups of a file follow each other, so few files are open at a time.
  std::iota(by_group_.begin(), by_group_.end(), size_t{0});
  std::ranges::sort(by_group_, {},
                    [&](size_t each) { return std::pair(ranges_[each].group, ranges_[each].extent.start); });
  for (auto first = by_group_.begin(); first != by_group_.end();) {
    const auto stop = std::find_if(first, by_group_.end(), [&](size_t each) {
      return table_.is_seekable ? each != *first : ranges_[each].group != ranges_[*first].group;
    });
    for (size_t block = 0; block < table_.blocks.size(); ++block) tasks_.push_back({block, {first, stop}});
    first = stop;
  }
}

bool Fill::advance(size_t number) {
  Task& task = tasks_[number];
  decode(task.ranges.front(), task.block);
  task.ranges = task.ranges.subspan(1);
  return !task.ranges.empty();
}

void Fill::decode_now(size_t range, size_t block) {
  const Timer timer(*this);
  decode(range, block);
}

void Fill::decode(size_t range, size_t block) {
  Step(*this, range, block).run();
  if (const size_t file = ranges_[range].file; --steps_left_[file] == 0) files_[file]->close();
}

Fill::LargestPage Fill::largest_page() const {
  const std::lock_guard lock(mutex_);
  return largest_page_;
}

}  // namespace rowfeed
