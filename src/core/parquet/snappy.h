// Snappy decompression.
//
// Snappy is Parquet's usual codec, and no Python package offers it as a C function. Calling a library through Python
// would take the GIL twice a page.
#pragma once

#include <optional>

#include "base/bytes.h"

namespace rowfeed::snappy {

// Compressors work on blocks of this size, which do not refer to each other. The format does not promise that.
constexpr size_t kBlock = 1 << 16;
constexpr size_t kMostStoredBlock = kBlock + kBlock / 6 + 32;

// Both need kSlack after their source and their target.

// Returns whether `source` decompresses to exactly the size of `target`.
bool decompress(Bytes source, std::span<Byte> target);
// Fills `target` from the elements at the start of `source`, and returns the bytes that those take. It fails if an
// element reaches beyond either end of the target.
std::optional<size_t> decompress_block(Bytes source, std::span<Byte> target);

}  // namespace rowfeed::snappy
