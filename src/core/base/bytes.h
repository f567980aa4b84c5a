// Bytes, and unaligned access to the values in them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>

namespace rowfeed {

static_assert(std::endian::native == std::endian::little && sizeof(size_t) == 8,
              "rowfeed needs a little-endian, 64-bit machine.");

using Byte = uint8_t;
using Bytes = std::span<const Byte>;

constexpr size_t kCacheLine = 64;
// Every buffer that the core allocates has this many bytes to spare, so that hot loops can move whole vectors.
constexpr size_t kSlack = 64;

// Values that somebody else has allocated, such as a NumPy array, and that live as long as this does.
template <class T>
struct Shared : std::span<T> {
  Shared() = default;
  Shared(std::span<T> values, std::shared_ptr<const void> keeper) : std::span<T>(values), owner(std::move(keeper)) {}
  std::shared_ptr<const void> owner;
};

template <class T>
[[gnu::always_inline]] inline T load(const Byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] inline void store(Byte* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

constexpr size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

// Calls `function` with a zero of the unsigned type that has `width` bytes.
template <class Function>
decltype(auto) with_word(size_t width, Function&& function) {
  switch (width) {
    case 1:
      return function(uint8_t{});
    case 2:
      return function(uint16_t{});
    case 4:
      return function(uint32_t{});
    default:
      return function(uint64_t{});
  }
}

}  // namespace rowfeed
