#include "parquet/data_page.h"

#include "base/threshold.h"

namespace rowfeed {
namespace {

// A larger page is streamed. A smaller one is decompressed whole, even if only its levels are needed.
constexpr size_t kGiantPage = threshold(2 << 20, 200), kSmallPage = threshold(160 << 10, 100);
constexpr size_t kManyValues = threshold(1 << 15, 24);
constexpr size_t kChecksumStep = threshold(256 << 10, 64);

struct LevelCount {
  size_t equal;
  Byte largest;
};

ROWFEED_KERNEL LevelCount count_level(const Byte* levels, size_t slots, Byte level) {
  static_assert(Strip::kMostSlots <= UINT16_MAX);
  uint16_t equal = 0;
  Byte largest = 0;
  for (size_t at = 0; at < slots; ++at) {
    equal += levels[at] == level;
    largest = std::max(largest, levels[at]);
  }
  return {equal, largest};
}

// Returns how many of the levels are `highest`.
size_t count_highest(const Byte* levels, size_t slots, Byte highest) {
  const auto [equal, largest] = vectorized<count_level>(levels, slots, highest);
  if (largest > highest) throw Damaged("a level is out of range");
  return equal;
}

}  // namespace

Bytes DataPage::Source::view(size_t position, size_t least) {
  if (stream && position + least > bytes.size()) bytes = stream->view(0, position + least);
  return bytes.subspan(position);
}

void DataPage::open_levels(PageReader& pages, const KeptPage& kept) {
  if (opened_ != Opened::Nothing) return;
  body_size_ = pages.body_of(header_).raw_size;
  if (header_.type == PageType::DataV2) {
    v2_levels_.bytes = pages.read_levels(header_);
  } else if (kept.find(header_) || body_size_ <= kSmallPage || !pages.can_stream(header_)) {
    return open_values(pages, kept, nullptr);
  } else {
    head_.stream = &pages.attach(head_stream_, header_);
  }
  find_levels();
  opened_ = Opened::Levels;
  attach_all();
}

void DataPage::open_values(PageReader& pages, const KeptPage& kept, Heap* window) {
  if (opened_ == Opened::Values) return;
  body_size_ = pages.body_of(header_).raw_size;
  if (header_.type == PageType::DataV2 && opened_ == Opened::Nothing) v2_levels_.bytes = pages.read_levels(header_);
  const auto copy = kept.find(header_);
  text_is_in_window_ =
      window && !copy && !leaf_.type && header_.encoding == Encoding::Plain && body_size_ < window->capacity();
  const bool is_giant = body_size_ > kGiantPage && header_.encoding != Encoding::ByteStreamSplit;
  if (is_giant && !text_is_in_window_ && pages.can_stream(header_)) {
    if (!body_stream_) pages.verify(header_, kChecksumStep);
    head_.stream = &pages.attach(head_stream_, header_);
    pages.attach(body_stream_, header_);
  } else {
    Byte* const room = text_is_in_window_ ? window->at(window->take(body_size_ + kSlack)) : nullptr;
    whole_.bytes = copy ? *copy : pages.read_body(header_, room);
    head_ = whole_;
    head_stream_ = nullptr;
    body_stream_ = nullptr;
  }
  find_levels();
  opened_ = Opened::Values;
  attach_all();
}

void DataPage::find_levels() {
  if (values_start_) return;
  const bool is_v2 = header_.type == PageType::DataV2;
  Cursor cursor = is_v2 ? Cursor(v2_levels_, 0, header_.levels_size()) : Cursor(head_, 0, body_size_);
  const auto section = [&](Byte highest, size_t v2_size) {
    // In a version 1 page, levels follow their own size, and are left out if all must be 0.
    size_t size = v2_size;
    if (!is_v2) size = highest ? cursor.read<uint32_t>() : 0;
    return HybridReader(cursor.section(size), static_cast<size_t>(std::bit_width(highest)));
  };
  row_starts_ = repetitions_ = section(leaf_.depth, header_.repetition_size);
  definitions_ = section(leaf_.max_level, header_.definition_size);
  values_start_ = head_size_ = is_v2 ? 0 : cursor.position();
}

void DataPage::attach_all() {
  // From here on the head must not move, since several cursors look into it.
  if (head_.stream) head_.view(head_size_, 0);
  Source& levels = header_.type == PageType::DataV2 ? v2_levels_ : head_;
  for (HybridReader* reader : {&row_starts_, &repetitions_, &definitions_}) reader->cursor().attach(levels);
  if (values_) values_->attach(head_, body_stream_ ? static_cast<ByteSource&>(*body_stream_) : whole_);
}

// A page of nothing but nulls may lack even the start of its encoding, so that waits for the first value.
ValueReader& DataPage::values() {
  if (!values_) {
    values_ = rowfeed::open_values(header_.encoding, Cursor(head_, *values_start_, body_size_), leaf_);
    head_size_ = values_->position();
    attach_all();
  }
  return *values_;
}

void DataPage::pass_slots(size_t slots) {
  left_ -= slots;
  lagging_slots_ += slots;
}

HybridReader::Passed DataPage::pass_rows(size_t rows, uint32_t* starts) {
  HybridReader::Passed passed;
  if (leaf_.depth) {
    passed = row_starts_.find_zeros({left_, rows}, starts);
  } else {
    passed.values = passed.zeros = std::min(left_, rows);
    for (uint32_t slot = 0; starts && slot < passed.values; ++slot) starts[slot] = slot;
  }
  pass_slots(passed.values);
  return passed;
}

void DataPage::catch_up(size_t slots, StripBuffers& buffers) {
  while (lagging_slots_ > slots) {
    const size_t behind = lagging_slots_ - slots;
    const size_t full = leaf_.max_level ? definitions_.skip_runs_of(leaf_.max_level, behind) : behind;
    if (needs_repetitions()) repetitions_.skip(full);
    lagging_slots_ -= full;
    lagging_values_ += full;
    if (full < behind) lagging_values_ += read_levels(std::min(behind - full, Strip::kMostSlots), buffers).present;
  }
}

Strip DataPage::read_levels(size_t slots, StripBuffers& buffers) {
  Strip strip{slots, slots, nullptr, nullptr};
  lagging_slots_ -= slots;
  if (const size_t full = leaf_.max_level ? definitions_.skip_runs_of(leaf_.max_level, slots) : slots; full < slots) {
    std::memset(buffers.definitions, leaf_.max_level, full);
    definitions_.read(buffers.definitions + full, slots - full);
    strip.present = count_highest(buffers.definitions, slots, leaf_.max_level);
    if (strip.present < slots) strip.definitions = buffers.definitions;
  }
  if (needs_repetitions()) {
    repetitions_.read(buffers.repetitions, slots);
    count_highest(buffers.repetitions, slots, leaf_.depth);
    strip.repetitions = buffers.repetitions;
  }
  return strip;
}

void DataPage::read_values(size_t count, Sink& sink) {
  if (!count) return;
  if (lagging_values_) values().skip(std::exchange(lagging_values_, 0));
  values().read(count, sink);
}

void DataPage::offer_to(KeptPage& kept, Arena& cache) const {
  if (opened_ == Opened::Values && !body_stream_) kept.keep(header_, whole_.bytes, cache);
}

bool DataPage::is_large() const { return body_stream_ || header_.values > kManyValues; }

void DataPage::close() {
  opened_ = Opened::Nothing;
  head_ = whole_ = v2_levels_ = {};
}

size_t DataPage::held() const {
  return (head_stream_ ? head_stream_->held() : 0) + (body_stream_ ? body_stream_->held() : 0);
}

void DataPage::shrink() {
  head_stream_ = nullptr;
  if (body_stream_) body_stream_->shrink();
}

}  // namespace rowfeed
