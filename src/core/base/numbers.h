// The types of numbers in windows and batches, and the casts between them.
#pragma once

#include "base/bytes.h"

namespace rowfeed {

enum class Type : uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

constexpr size_t width_of(Type type) {
  constexpr Byte widths[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
  return widths[static_cast<size_t>(type)];
}

constexpr bool is_float(Type type) { return type >= Type::Float16; }

// Casts `count` values. Returns `count`, or the place of the first value that an integer or bool type cannot hold.
// Floats are rounded to the nearest, as NumPy and torch round them.
size_t cast(Type from, Type to, const Byte* source, Byte* target, size_t count);

// Writes `count` values of `width` bytes, each the lowest bytes of `bits`.
void fill(Byte* target, size_t count, size_t width, uint64_t bits);

}  // namespace rowfeed
