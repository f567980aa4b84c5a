#pragma once

#include "base/bytes.h"

namespace rowfeed {

// Transposing works on squares with a side of this many bytes.
constexpr size_t kTileBytes = 16;

// Turns `lines` lines of `length` values into `length` lines of `lines` values. The strides are in bytes.
//
// It reads up to kTileBytes beyond each line. It writes up to kTileBytes lines too many, and kTileBytes beyond the
// last.
void transpose(const Byte* source, size_t source_stride, Byte* target, size_t target_stride, size_t lines,
               size_t length, size_t width);

}  // namespace rowfeed
