// Memory that goes back to the system when it is freed, and two ways to use it.
#pragma once

#include <atomic>
#include <optional>
#include <utility>

#include "base/bytes.h"

namespace rowfeed {

// Bytes that start a cache line, have kSlack after them, and cost nothing until they are written.
class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t size) : Memory(size, size) {}
  // Only the first `expected` bytes get huge pages, each of which is taken whole at its first touch.
  Memory(size_t size, size_t expected);
  Memory(Memory&& other) noexcept { swap(other); }
  Memory& operator=(Memory other) noexcept {
    swap(other);
    return *this;
  }
  ~Memory();

  Byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  void swap(Memory& other) {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(mapping_, other.mapping_);
  }

  Byte* data_ = nullptr;
  size_t size_ = 0;
  std::span<Byte> mapping_;  // empty if the bytes came from the heap
};

Shared<Byte> reserve(size_t size, size_t expected = SIZE_MAX);

// A buffer that grows to the largest size that was asked of it.
class Scratch {
 public:
  // Returns room for `count` values. If the buffer has to grow, only its first `kept` bytes survive.
  template <class T = Byte>
  T* room(size_t count, size_t kept = 0) {
    if (count * sizeof(T) > memory_.size() || !memory_.data()) grow(count * sizeof(T), kept);
    return reinterpret_cast<T*>(memory_.data());
  }

  Byte* data() const { return memory_.data(); }
  size_t size() const { return memory_.size(); }

 private:
  void grow(size_t size, size_t kept);

  Memory memory_;
};

// A block of memory of which any number of threads claim parts, and which is freed all at once.
class Arena {
 public:
  // No part has the offset 0, which stands for a null. A row store has its header there.
  static constexpr size_t kHeader = kCacheLine;

  explicit Arena(size_t capacity) : Arena(reserve(kHeader + capacity + kSlack), kHeader) {}
  // Takes over memory of which the first `used` bytes are claimed. The last kSlack bytes stay free.
  Arena(Shared<Byte> memory, size_t used);

  // Returns the offset of `size` bytes that start a cache line.
  std::optional<size_t> try_claim(size_t size);
  size_t claim(size_t size);
  void reset();

  const Shared<Byte>& memory() const { return memory_; }
  Byte* data() const { return memory_.data(); }
  size_t capacity() const { return end_ - kHeader; }
  size_t used() const { return next_ - kHeader; }
  // The most that was ever claimed, which the system has therefore had to provide.
  size_t held() const;

 private:
  Shared<Byte> memory_;
  size_t end_;
  std::atomic<size_t> next_;
  size_t most_used_ = 0;
};

}  // namespace rowfeed
