#pragma once

#include <utility>

#include "base/simd.h"

namespace rowfeed {

// Collects small writes that follow each other, and streams them out in whole cache lines.
class LineWriter {
 public:
  // The most that `room` gives. A caller may also scribble on as much again.
  static constexpr size_t kPiece = 4096;

  explicit LineWriter(Byte* target) : target_(target) {}
  LineWriter(const LineWriter&) = delete;
  ~LineWriter() { flush(); }

  void seek(Byte* to) {
    if (to == target_ + held_) return;
    flush();
    target_ = to;
  }

  // Returns the place for the next `size` bytes.
  Byte* room(size_t size) {
    if (held_ + size > kPiece + kCacheLine) drain();
    return stage_ + std::exchange(held_, held_ + size);
  }

  void append(const Byte* from, size_t size) {
    if (size > kPiece / 4) {
      const size_t head = bytes_to_next_line(target_ + held_), tail = (size - head) % kCacheLine;
      std::memcpy(room(head), from, head);
      flush();
      stream(target_, from + head, size - head - tail);
      target_ += size - head - tail;
      from += size - tail;
      size = tail;
    }
    std::memcpy(room(size), from, size);
  }

  // Appends `count` values of `width` bytes, each with these bits.
  void repeat(uint64_t bits, size_t width, size_t count) {
    size_t size = count * width;
    for (; width < sizeof(bits); width *= 2) bits = (bits & ((uint64_t{1} << 8 * width) - 1)) | bits << 8 * width;
    uint64_t words[kCacheLine / sizeof(bits)];
    std::ranges::fill(words, bits);
    const auto* const line = reinterpret_cast<const Byte*>(words);
    const size_t head = std::min(size, bytes_to_next_line(target_ + held_));
    std::memcpy(room(head), line, kCacheLine);
    size -= head;
    if (size >= kCacheLine) flush();
    for (; size >= kCacheLine; size -= kCacheLine, target_ += kCacheLine) stream_line(target_, line);
    std::memcpy(room(size), line, kCacheLine);
  }

  void flush() {
    if (held_) stream(target_, stage_, held_);
    target_ += std::exchange(held_, 0);
  }

 private:
  // Writes all but the last, partial line.
  void drain() {
    const size_t rest = reinterpret_cast<uintptr_t>(target_ + held_) % kCacheLine, done = held_ - rest;
    stream(target_, stage_, done);
    std::memmove(stage_, stage_ + done, kCacheLine);
    target_ += done;
    held_ = rest;
  }

  Byte* target_;
  size_t held_ = 0;
  alignas(kCacheLine) Byte stage_[2 * kPiece + kCacheLine];
};

}  // namespace rowfeed
