// A place in one data page. Every level has a slot, also that of a null and of an empty list.
//
// Nothing is decompressed before it is needed, so a page whose slots are all passed over costs only its header, or for
// lists its levels. The place consists of positions, so it outlives the bytes, which `open_*` fetch again.
#pragma once

#include "parquet/hybrid.h"
#include "parquet/pages.h"
#include "parquet/values.h"

namespace rowfeed {

// The levels of some slots.
struct Strip {
  static constexpr size_t kMostSlots = 4096;

  size_t slots, present;    // the second counts the slots that have a value
  const Byte* definitions;  // null if all have one
  const Byte* repetitions;  // null unless the leaf needs them
};

// Room for one strip's levels.
struct StripBuffers {
  alignas(kCacheLine) Byte definitions[Strip::kMostSlots + kSlack];
  alignas(kCacheLine) Byte repetitions[Strip::kMostSlots + kSlack];
};

class DataPage {
 public:
  DataPage(const PageHeader& header, const Leaf& leaf) : header_(header), leaf_(leaf), left_(header.values) {}

  const PageHeader& header() const { return header_; }
  // The slots after the place.
  size_t left() const { return left_; }

  // Fetches as little of the page as gives its levels.
  void open_levels(PageReader& pages, const KeptPage& kept);
  // Fetches the page, or starts to stream it. Plain text goes straight to `window`, unless that is null.
  void open_values(PageReader& pages, const KeptPage& kept, Heap* window);
  bool text_is_in_window() const { return text_is_in_window_; }

  // Moves the place. In lists it needs the levels, stops before a row that would be one too many, and writes the first
  // slot of each row to `starts` unless that is null.
  void pass_slots(size_t slots);
  HybridReader::Passed pass_rows(size_t rows, uint32_t* starts);

  // Decoding lags behind the place. This skips until the next strip starts `slots` before it.
  void catch_up(size_t slots, StripBuffers& buffers);
  Strip read_levels(size_t slots, StripBuffers& buffers);
  // Reads the values of the strips since the last call.
  void read_values(size_t count, Sink& sink);

  // Copies the page to the cache, if it was decompressed whole.
  void offer_to(KeptPage& kept, Arena& cache) const;
  // Whether finding the place again would cost more than keeping it.
  bool is_large() const;
  // Lets go of the bytes, and keeps the place.
  void close();
  // The memory of its streams, and a way to free it.
  size_t held() const;
  void shrink();

 private:
  enum class Opened { Nothing, Levels, Values };

  // Bytes that lie in memory, or the front of a stream, which is then decompressed as far as it is looked at.
  struct Source : ByteSource {
    Bytes bytes;
    PageStream* stream = nullptr;
    Bytes view(size_t position, size_t least) override;
  };

  bool needs_repetitions() const { return leaf_.depth && (leaf_.marks == Marks::Levels || !leaf_.inner_shape.empty()); }
  void find_levels();
  void attach_all();
  ValueReader& values();

  PageHeader header_;
  const Leaf& leaf_;
  size_t left_;
  size_t lagging_slots_ = 0, lagging_values_ = 0;

  Opened opened_ = Opened::Nothing;
  bool text_is_in_window_ = false;
  // The head is the front of the body, with the levels of version 1 and any lengths. It is read beside the values.
  Source v2_levels_, head_, whole_;
  std::unique_ptr<PageStream> head_stream_, body_stream_;
  size_t body_size_ = 0;
  std::optional<size_t> values_start_;
  size_t head_size_ = 0;

  HybridReader row_starts_, repetitions_, definitions_;
  std::unique_ptr<ValueReader> values_;
};

}  // namespace rowfeed
