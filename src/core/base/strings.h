#pragma once

#include "base/bytes.h"
#include "base/errors.h"

namespace rowfeed {

// Strings that lie back to back, as in an Arrow array.
struct Strings {
  Shared<const Byte> data;
  Shared<const int64_t> edges;  // [strings + 1]

  size_t size() const { return edges.empty() ? 0 : edges.size() - 1; }

  Bytes operator[](size_t number) const {
    const auto start = static_cast<size_t>(edges[number]), stop = static_cast<size_t>(edges[number + 1]);
    require(start <= stop && stop <= data.size(), "The offsets of the strings lie outside their bytes.");
    return data.subspan(start, stop - start);
  }
};

}  // namespace rowfeed
