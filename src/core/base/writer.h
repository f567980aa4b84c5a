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
