// Saved states, splits and users' embedding tables depend on these, so they are frozen.
#pragma once

#include "base/bytes.h"

namespace rowfeed {

// The step from one state of SplitMix64 to the next.
constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// SplitMix64's mixer.
constexpr uint64_t mix(uint64_t word) {
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
  return word ^ (word >> 31);
}

constexpr uint64_t fnv1a(Bytes text) {
  uint64_t state = 0xCBF29CE484222325;
  for (const Byte byte : text) state = (state ^ byte) * 0x100000001B3;
  return state;
}

}  // namespace rowfeed
