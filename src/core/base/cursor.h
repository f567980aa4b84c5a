// The one way in which a file's bytes are read: each step is checked against their end.
#pragma once

#include <algorithm>

#include "base/bytes.h"
#include "base/errors.h"

namespace rowfeed {

// Bytes that need not all be in memory at once, such as those of a giant page.
class ByteSource {
 public:
  virtual ~ByteSource() = default;
  // Returns at least `least` bytes from `position` on, with kSlack after them. They last until the next call.
  // The caller has checked that the source is that long.
  virtual Bytes view(size_t position, size_t least) = 0;
};

class Cursor {
 public:
  Cursor() = default;
  explicit Cursor(Bytes bytes)
      : at_(bytes.data()), end_(at_ + bytes.size()), end_position_(bytes.size()), limit_(bytes.size()) {}
  Cursor(ByteSource& source, size_t position, size_t limit)
      : end_position_(position), limit_(limit), source_(&source) {}

  size_t position() const { return end_position_ - in_view(); }
  size_t left() const { return limit_ - position(); }

  // Goes on at the same position in another copy of the bytes.
  void attach(ByteSource& source) { *this = Cursor(source, position(), limit_); }

  const Byte* peek(size_t size) {
    if (in_view() < size) [[unlikely]] {
      refill(size);
    }
    return at_;
  }

  const Byte* take(size_t size) {
    const Byte* start = peek(size);
    at_ += size;
    return start;
  }

  void skip(size_t size) {
    if (size <= in_view()) {
      at_ += size;
      return;
    }
    check(size);
    *this = Cursor(*source_, position() + size, limit_);
  }

  // Passes over `size` bytes, and returns a cursor that has only those.
  Cursor section(size_t size) {
    check(size);
    Cursor inner = *this;
    inner.limit_ = position() + size;
    inner.trim();
    skip(size);
    return inner;
  }

  template <class T>
  T read() {
    return load<T>(take(sizeof(T)));
  }

  uint64_t varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = read<Byte>();
      value |= uint64_t{byte & 0x7Fu} << shift;
      if (byte < 0x80) return value;
    }
    throw Damaged("a number has more than 64 bits");
  }

  int64_t zigzag() {
    const uint64_t coded = varint();
    return static_cast<int64_t>((coded >> 1) ^ (0 - (coded & 1)));
  }

 private:
  size_t in_view() const { return static_cast<size_t>(end_ - at_); }

  void check(size_t size) const {
    if (size > left()) [[unlikely]] {
      throw Damaged("the data ends before all that it announces");
    }
  }

  void trim() {
    const size_t beyond = end_position_ - std::min(end_position_, limit_);
    end_ -= beyond;
    end_position_ -= beyond;
  }

  [[gnu::noinline]] void refill(size_t size) {
    check(size);
    const size_t start = position();
    const Bytes bytes = source_->view(start, size);
    at_ = bytes.data();
    end_ = at_ + bytes.size();
    end_position_ = start + bytes.size();
    trim();
  }

  // Values of no bits take no bytes, but a hot loop still loads its slack.
  static constexpr Byte kNothing[kSlack] = {};

  const Byte* at_ = kNothing;
  const Byte* end_ = kNothing;
  size_t end_position_ = 0;  // of `end_`
  size_t limit_ = 0;
  ByteSource* source_ = nullptr;
};

}  // namespace rowfeed
