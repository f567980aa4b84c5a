#pragma once

#include <cstddef>

namespace rowfeed {

// The core's own checks change some thresholds, so that small files take the paths of large ones.
constexpr size_t threshold([[maybe_unused]] size_t usual, [[maybe_unused]] size_t in_checks) {
#ifdef ROWFEED_SANITIZED
  return in_checks;
#else
  return usual;
#endif
}

}  // namespace rowfeed
