// Vector code is written once, in the compiler's own vector types, and compiled both with and without AVX2.
#pragma once

#include <algorithm>

#include "base/bytes.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

// Marks a function that `vectorized` calls, and each function that such a kernel calls in its loop.
#define ROWFEED_KERNEL [[gnu::always_inline]] inline

namespace rowfeed {

#ifdef __x86_64__
inline const bool has_avx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"));

template <auto Kernel, class... Arguments>
[[gnu::target("avx2,bmi2")]] auto with_avx2(Arguments... arguments) {
  return Kernel(arguments...);
}

template <auto Kernel, class... Arguments>
auto vectorized(Arguments... arguments) {
  return has_avx2 ? with_avx2<Kernel>(arguments...) : Kernel(arguments...);
}
#else
template <auto Kernel, class... Arguments>
auto vectorized(Arguments... arguments) {
  return Kernel(arguments...);
}
#endif

// Writes an aligned cache line without reading it first. Beyond the caches that is up to three times as fast, and it
// leaves the caches to the trainer.
ROWFEED_KERNEL void stream_line(Byte* to, const Byte* from) {
#ifdef __x86_64__
  for (size_t at = 0; at < kCacheLine; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), load<__m128i>(from + at));
  }
#else
  std::memcpy(to, from, kCacheLine);
#endif
}

// Makes this thread's streamed lines visible to other threads.
inline void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

inline size_t bytes_to_next_line(const Byte* at) { return (0 - reinterpret_cast<uintptr_t>(at)) % kCacheLine; }

// Copies to memory that will not be read soon.
inline void stream(Byte* to, const Byte* from, size_t size) {
  size_t done = std::min(bytes_to_next_line(to), size);
  if (done) std::memcpy(to, from, done);
  for (; done + kCacheLine <= size; done += kCacheLine) stream_line(to + done, from + done);
  if (done < size) std::memcpy(to + done, from + done, size - done);
}

// Fetches a line into the second cache, which can wait for about twice as many lines at once as the first.
inline void prefetch(const void* at) { __builtin_prefetch(at, 0, 2); }

}  // namespace rowfeed
