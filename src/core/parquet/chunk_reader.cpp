#include "parquet/chunk_reader.h"

#include <numeric>

namespace rowfeed {
namespace {

constexpr size_t kRowsAtOnce = 2048;

Damaged wrong_row_count() { return Damaged("its pages hold another number of rows than its footer says"); }

ROWFEED_KERNEL size_t count_from(const Byte* levels, size_t slots, Byte least) {
  uint16_t count = 0;
  for (size_t at = 0; at < slots; ++at) count += levels[at] >= least;
  return count;
}

template <class Word>
ROWFEED_KERNEL void fill_nulls(const Byte* __restrict levels, size_t slots, Byte full, Word filler,
                               Byte* __restrict values) {
  for (size_t at = 0; at < slots; ++at) {
    const auto value = load<Word>(values + at * sizeof(Word));
    store(values + at * sizeof(Word), levels[at] == full ? value : filler);
  }
}

// Moves values to the slots whose level is `full`, and fills the others.
template <class Word>
void spread(const Byte* dense, const Byte* levels, size_t slots, Byte full, Word filler, Byte* target) {
  // Nulls are unpredictable, so each slot first gets the next value, and a second loop, on vectors, fills the nulls.
  size_t next = 0;
#pragma GCC unroll 8
  for (size_t at = 0; at < slots; ++at) {
    store(target + at * sizeof(Word), load<Word>(dense + next * sizeof(Word)));
    next += levels[at] == full ? 1 : 0;
  }
  vectorized<fill_nulls<Word>>(levels, slots, full, filler, target);
}

ROWFEED_KERNEL void mark_presence(const Byte* __restrict levels, size_t slots, Byte full, Byte* __restrict marks) {
  for (size_t at = 0; at < slots; ++at) marks[at] = levels[at] == full;
}

ROWFEED_KERNEL void add_repetitions(const Byte* __restrict repetitions, size_t slots, Byte* __restrict marks) {
  for (size_t at = 0; at < slots; ++at) marks[at] |= static_cast<Byte>(repetitions[at] << kDefinitionBits);
}

// Returns the repetition levels of the elements of an outermost list, for at least a strip after the first element.
std::vector<Byte> pattern_of(const std::vector<size_t>& shape) {
  const size_t period = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
  std::vector<Byte> pattern(period + Strip::kMostSlots);
  size_t step = 1;
  for (size_t depth = shape.size() + 1; depth > 0; --depth) {
    for (size_t at = 0; at < pattern.size(); at += step) pattern[at] = static_cast<Byte>(depth);
    if (depth > 1) step *= shape[depth - 2];
  }
  return pattern;
}

}  // namespace

const Bookmark::PageStart* Bookmark::page_before(size_t wanted) const {
  const auto after = std::ranges::upper_bound(pages, wanted, {}, &PageStart::rows);
  return after == pages.begin() ? nullptr : &*std::prev(after);
}

void Bookmark::forget_cache() {
  dictionary = page = {};
  charged = 0;
}

ChunkReader::ChunkReader(const ChunkTask& task)
    : task_(task),
      leaf_(task.leaf),
      pages_(task.file, task.chunk, task.leaf, task.codecs, task.buffers),
      heap_(task.window),
      bookmark_(task.bookmark ? *task.bookmark : own_bookmark_),
      next_page_(static_cast<size_t>(task.chunk.start)) {
  if (!task.bookmark) pages_.fetch_if_small();
  if ((page_ = std::move(bookmark_.place))) {
    next_page_ = page_->header().stop();
    row_ = bookmark_.row;
    values_ = bookmark_.values;
  }
}

bool ChunkReader::find_slot() {
  const auto all_values = static_cast<size_t>(task_.chunk.values);
  while (!page_ || !page_->left()) {
    if (values_ == all_values) return false;
    const PageHeader header = pages_.header_at(next_page_);
    next_page_ = header.stop();
    if (!header.is_data() || !header.values) continue;
    if (header.values > all_values - values_) throw Damaged("its pages hold more values than its footer says");
    if (task_.bookmark && (bookmark_.pages.empty() || bookmark_.pages.back().position < header.start)) {
      bookmark_.pages.push_back({header.start, row_, values_});
    }
    page_ = std::make_unique<DataPage>(header, leaf_);
    values_ += header.values;
  }
  return true;
}

void ChunkReader::seek(size_t row) {
  if (const auto* known = bookmark_.page_before(row); known && (row < row_ || known->position >= next_page_)) {
    page_ = nullptr;
    next_page_ = known->position;
    row_ = known->rows;
    values_ = known->values;
  }
  while (true) {
    if (!find_slot()) throw wrong_row_count();
    if (has_lists()) {
      // The values of a page that probably has the row will be needed anyway.
      const double rows_left =
          static_cast<double>(page_->left() * task_.rows) / static_cast<double>(task_.chunk.values);
      if (static_cast<double>(row - row_) < rows_left) {
        open_values();
      } else {
        page_->open_levels(pages_, bookmark_.page);
      }
      if (!row_ && page_->pass_rows(0, nullptr).values) throw Damaged("its first value goes on with a list");
      row_ += page_->pass_rows(row - row_, nullptr).zeros;
    } else {
      const size_t passed = std::min(page_->left(), row - row_);
      page_->pass_slots(passed);
      row_ += passed;
    }
    if (page_->left()) return;
  }
}

void ChunkReader::open_values() {
  if (leaf_.only_lengths) return page_->open_levels(pages_, bookmark_.page);
  if (page_->header().uses_dictionary() && !dictionary_) {
    // The page may already lie in the buffer that the dictionary is read into.
    page_->close();
    read_dictionary();
  }
  page_->open_values(pages_, bookmark_.page, task_.bookmark ? nullptr : &heap_);
}

void ChunkReader::read_dictionary() {
  const PageHeader header = pages_.header_at(static_cast<size_t>(task_.chunk.start));
  const bool is_plain = header.encoding == Encoding::Plain || header.encoding == Encoding::PlainDictionary;
  if (header.type != PageType::Dictionary || !is_plain)
    throw Damaged("a page refers to a dictionary that is not there");
  const size_t entries = header.values, size = pages_.body_of(header).raw_size;
  if (entries * (leaf_.stored ? width_of(*leaf_.stored) : 4) > size) {
    throw Damaged("a dictionary has fewer values than its header says");
  }
  // Text of which all is wanted is decompressed straight into the window. Other text is copied as it is used.
  const bool is_in_window = !leaf_.type && !task_.bookmark && size < heap_.capacity();
  const auto kept = bookmark_.dictionary.find(header);
  Bytes bytes = kept ? *kept : pages_.read_body(header, is_in_window ? heap_.at(heap_.take(size + kSlack)) : nullptr);
  Dictionary& dictionary = dictionary_.emplace(Dictionary{entries, bytes.data()});

  if (!leaf_.type && !is_in_window) {
    dictionary.page = bytes.data();
    dictionary.offsets = task_.buffers.entries.room<TextOffset>(entries + entries / 2 + 1);
    dictionary.values = reinterpret_cast<const Byte*>(dictionary.offsets);
    auto* const places = reinterpret_cast<uint32_t*>(std::fill_n(dictionary.offsets, entries, 0));
    dictionary.places = places;
    Cursor cursor(bytes);
    for (uint32_t& place : std::span(places, entries)) {
      place = static_cast<uint32_t>(cursor.position());
      cursor.take(cursor.read<uint32_t>());
    }
  } else if (!kept && (leaf_.stored != leaf_.type || leaf_.categories || is_in_window)) {
    Byte* const values = task_.buffers.entries.room(entries * leaf_.width());
    Sink sink{leaf_, heap_, nullptr, values, false, is_in_window};
    open_plain(Cursor(bytes), leaf_)->read(entries, sink);
    dictionary.values = values;
    bytes = {values, entries * leaf_.width()};
  }
  dictionary_to_keep_ = {header, bytes};
}

template <class Visit>
void ChunkReader::decode(size_t slots, Byte* values, Byte* marks, bool streams, Visit&& visit) {
  page_->catch_up(slots, task_.buffers.strip);
  for (size_t done = 0; done < slots;) {
    Byte* const target = leaf_.only_lengths ? nullptr : values + done * leaf_.width();
    // Strips end with a cache line of the target, so that none is streamed in two parts.
    const size_t into_line = reinterpret_cast<uintptr_t>(target) % kCacheLine / leaf_.width();
    const Strip strip = page_->read_levels(std::min(slots - done, Strip::kMostSlots - into_line), task_.buffers.strip);
    visit(strip, done);
    if (target) decode_values(strip, target, streams);
    if (marks) write_marks(strip, marks + done);
    done += strip.slots;
  }
}

void ChunkReader::decode_values(const Strip& strip, Byte* values, bool streams) {
  Byte* const dense = strip.definitions ? task_.buffers.dense : values;
  Sink sink{leaf_,
            heap_,
            dictionary_ ? &*dictionary_ : nullptr,
            dense,
            streams && dense == values,
            page_->text_is_in_window()};
  page_->read_values(strip.present, sink);
  if (!strip.definitions) return;

  const auto from = [&](Byte level) { return vectorized<count_from>(strip.definitions, strip.slots, level); };
  if (!leaf_.inner_shape.empty() && from(leaf_.list_level) > from(leaf_.element_level)) {
    throw Unsupported("an inner list that is null or empty");
  }
  if (!leaf_.nulls_allowed && from(leaf_.element_level) > strip.present) throw UnexpectedNull();
  with_word(leaf_.width(), [&]<class Word>(Word) {
    spread(dense, strip.definitions, strip.slots, leaf_.max_level, static_cast<Word>(leaf_.null_bits), values);
  });
}

void ChunkReader::write_marks(const Strip& strip, Byte* marks) const {
  const bool has_levels = leaf_.marks == Marks::Levels;
  if (!strip.definitions) {
    std::memset(marks, has_levels ? leaf_.level_map[leaf_.max_level] : 1, strip.slots);
  } else if (has_levels) {
    for (size_t at = 0; at < strip.slots; ++at) marks[at] = leaf_.level_map[strip.definitions[at]];
  } else {
    vectorized<mark_presence>(strip.definitions, strip.slots, leaf_.max_level, marks);
  }
  if (has_levels && strip.repetitions) vectorized<add_repetitions>(strip.repetitions, strip.slots, marks);
}

void ChunkReader::read_scalars(size_t rows, Byte* values, Byte* marks, bool streams) {
  for (size_t done = 0; done < rows;) {
    if (!find_slot()) throw wrong_row_count();
    open_values();
    const size_t slots = std::min(page_->left(), rows - done);
    page_->pass_slots(slots);
    decode(slots, values + done * leaf_.width(), marks ? marks + done : nullptr, streams, [](const Strip&, size_t) {});
    row_ += slots;
    done += slots;
  }
}

// Adds the slots of consecutive rows to the window's heap, and writes the rows' spans.
class ChunkReader::Lists {
 public:
  explicit Lists(ChunkReader& reader)
      : reader_(reader),
        leaf_(reader.leaf_),
        heap_(reader.heap_),
        width_(leaf_.only_lengths ? 0 : leaf_.width()),
        has_marks_(leaf_.marks != Marks::None) {}

  // Adds the slots that the page has just passed. Those before `starts[0]` go on with the last row.
  void add(size_t slots, std::span<const uint32_t> starts, Span* spans) {
    const size_t carried = starts.empty() ? slots : starts.front();
    Span* const open = carried ? last_ : nullptr;
    if (carried && (!open || open->length <= 0)) throw Damaged("a list goes on that has not begun");
    const size_t before = open ? open->size() : 0;
    make_room(slots, open);
    if (open) open->length += static_cast<int64_t>(carried);
    for (size_t row = 0; row < starts.size(); ++row) {
      const size_t start = starts[row], stop = row + 1 < starts.size() ? starts[row + 1] : slots;
      spans[row] = {static_cast<int64_t>(values_ + start * width_), static_cast<int64_t>(stop - start),
                    has_marks_ ? static_cast<int64_t>(marks_ + start) : Span::kNull};
      last_ = &spans[row];
    }

    size_t next = 0;  // the first row that begins in the strip, or after it
    reader_.decode(
        slots, heap_.at(values_), has_marks_ ? heap_.at(marks_) : nullptr, true, [&](const Strip& strip, size_t first) {
          // Each turn takes the slots of the row before `next`, and then begins that one.
          for (size_t at = first, stop = first + strip.slots;; ++next) {
            const size_t end = next < starts.size() ? std::min<size_t>(starts[next], stop) : stop;
            if (!leaf_.inner_shape.empty() && at < end) {
              check_shape(strip.repetitions + (at - first), end - at, next ? at - starts[next - 1] : before + at);
            }
            if (end == stop) return;
            if (strip.definitions && leaf_.marks != Marks::Levels) {
              const int missing = leaf_.list_level - strip.definitions[end - first];
              if (missing > 0) spans[next].length = missing > 1 ? Span::kNull : 0;
            }
            at = end;
          }
        });
    values_ += slots * width_;
    marks_ += slots;
    room_ -= slots;
  }

 private:
  // A row that goes on from the last page is moved along, to stay in one piece.
  void make_room(size_t slots, Span* open) {
    if (room_ >= slots) return;
    const size_t held = open ? open->size() : 0;
    // With room to double, a row of many pages is moved only a few times.
    room_ = std::max(slots, held);
    const size_t slot_bytes = has_marks_ ? width_ + 1 : width_;
    const size_t values = heap_.take(round_up((held + room_) * slot_bytes, sizeof(uint64_t)));
    const size_t marks = values + (held + room_) * width_;
    if (open) {
      std::memcpy(heap_.at(values), heap_.at(static_cast<size_t>(open->values)), held * width_);
      open->values = static_cast<int64_t>(values);
    }
    if (open && has_marks_) {
      std::memcpy(heap_.at(marks), heap_.at(static_cast<size_t>(open->marks)), held);
      open->marks = static_cast<int64_t>(marks);
    }
    values_ = values + held * width_;
    marks_ = marks + held;
  }

  // Compares the repetition levels of a row's slots, from slot `place` on, with those that the inner shape gives.
  void check_shape(const Byte* repetitions, size_t slots, size_t place) {
    std::vector<Byte>& pattern = reader_.pattern_;
    if (pattern.empty()) pattern = pattern_of(leaf_.inner_shape);
    const size_t period = pattern.size() - Strip::kMostSlots, skipped = place ? 0 : 1;
    if (std::memcmp(repetitions + skipped, &pattern[place % period] + skipped, slots - skipped)) {
      throw Unsupported("inner lists of other lengths");
    }
  }

  ChunkReader& reader_;
  const Leaf& leaf_;
  Heap& heap_;
  size_t width_;
  bool has_marks_;
  Span* last_ = nullptr;
  size_t values_ = 0, marks_ = 0, room_ = 0;  // the next free offsets, and the slots that fit there
};

void ChunkReader::read_lists(std::span<Span> spans) {
  Lists lists(*this);
  uint32_t starts[kRowsAtOnce];
  // A list may go on in the next page, so the page after the last row is looked at too.
  while ((!spans.empty() || has_lists()) && find_slot()) {
    if (spans.empty()) {
      page_->open_levels(pages_, bookmark_.page);
    } else {
      open_values();
    }
    const auto [slots, rows] = page_->pass_rows(std::min(spans.size(), kRowsAtOnce), starts);
    if (!slots) break;
    open_values();
    lists.add(slots, {starts, rows}, spans.data());
    spans = spans.subspan(rows);
    row_ += rows;
  }
  if (!spans.empty()) throw wrong_row_count();
}

void ChunkReader::finish() {
  if (row_ == task_.rows) {
    if ((page_ && page_->left()) || values_ < static_cast<size_t>(task_.chunk.values)) throw wrong_row_count();
    return;
  }
  if (!task_.bookmark) return;
  Arena& cache = *task_.cache;
  if (dictionary_to_keep_) bookmark_.dictionary.keep(dictionary_to_keep_->first, dictionary_to_keep_->second, cache);
  if (!page_ || !page_->left()) return;
  page_->offer_to(bookmark_.page, cache);
  if (!page_->is_large()) return;
  page_->close();
  // Claimed bytes that are never written cost nothing, so the cache can account for memory that lies outside it.
  if (const size_t held = page_->held(); held > bookmark_.charged) {
    if (cache.try_claim(held - bookmark_.charged)) {
      bookmark_.charged = held;
    } else {
      page_->shrink();
    }
  }
  bookmark_.place = std::move(page_);
  bookmark_.row = row_;
  bookmark_.values = values_;
}

}  // namespace rowfeed
