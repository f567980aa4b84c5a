// Turns values as a page stores them into values as a window holds them.
#pragma once

#include "base/hashes.h"
#include "base/memory.h"
#include "base/simd.h"
#include "parquet/leaf.h"

namespace rowfeed {

// Takes room in an arena for one thread. A claim takes whole cache lines, so small needs share one.
class Heap {
 public:
  explicit Heap(Arena& arena) : arena_(arena) {}

  Byte* at(size_t offset) const { return arena_.data() + offset; }
  size_t capacity() const { return arena_.capacity(); }

  // Returns the offset of `size` bytes.
  size_t take(size_t size) {
    taken_ += size;
    if (size > end_ - next_ || !next_) {
      const size_t shared = std::min<size_t>(taken_ / 16, 64 << 10);
      if (size > shared / 4) return arena_.claim(size);
      next_ = arena_.claim(shared);
      end_ = next_ + shared;
    }
    return std::exchange(next_, next_ + size);
  }

  // Copies a string, and returns its offset.
  TextOffset keep(Bytes text) {
    const size_t offset = take(4 + text.size());
    store(at(offset), static_cast<uint32_t>(text.size()));
    if (text.size() >= 4096) {
      stream(at(offset) + 4, text.data(), text.size());
    } else if (!text.empty()) {
      std::memcpy(at(offset) + 4, text.data(), text.size());
    }
    return offset;
  }

 private:
  Arena& arena_;
  size_t next_ = 0, end_ = 0, taken_ = 0;
};

struct Dictionary {
  size_t entries = 0;
  const Byte* values = nullptr;  // as the window holds them
  // For text that is not in the window yet: the page, and where each entry's size lies in it. An entry is copied when
  // it is first used, and until then its offset is 0.
  const Byte* page = nullptr;
  const uint32_t* places = nullptr;
  TextOffset* offsets = nullptr;
};

// The decoder of an encoding calls one of `numbers`, `text` and `entries`, which append to `out`.
struct Sink {
  const Leaf& leaf;
  Heap& heap;
  const Dictionary* dictionary;
  Byte* out;
  bool streams;            // `out` will not be read soon
  bool text_is_in_window;  // the page is plain, and was decompressed there

  void numbers(const Byte* stored, size_t count);
  // Takes at most kMostEntries.
  void entries(const uint32_t* indices, size_t count);
  static constexpr size_t kMostEntries = 1024;

  void text(Bytes value) {
    if (leaf.categories) return id(leaf.categories->id_of(mix(fnv1a(value)), value));
    store(out, text_is_in_window ? static_cast<TextOffset>(value.data() - 4 - heap.at(0)) : heap.keep(value));
    out += sizeof(TextOffset);
  }

 private:
  void id(int64_t number) {
    leaf.type == Type::Int32 ? store(out, static_cast<int32_t>(number)) : store(out, number);
    out += leaf.width();
  }
};

}  // namespace rowfeed
