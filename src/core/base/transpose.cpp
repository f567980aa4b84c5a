#include "base/transpose.h"

#include <array>
#include <utility>

#include "base/simd.h"

namespace rowfeed {
namespace {

template <class Word>
struct Tile {
  static constexpr size_t kSide = kTileBytes / sizeof(Word);
  typedef Word Line __attribute__((vector_size(kTileBytes)));

  // Interleaves the lower or the upper halves of two lines.
  template <size_t kFirst, size_t... kLane>
  ROWFEED_KERNEL static Line zip(Line a, Line b, std::index_sequence<kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kSide)...);
#else
    return __builtin_shuffle(a, b, Line{(kFirst + kLane / 2 + kLane % 2 * kSide)...});
#endif
  }

  // A perfect shuffle of the lines, done once for each bit of their number, transposes them.
  ROWFEED_KERNEL void transpose() {
#pragma GCC unroll 4
    for (size_t round = 1; round < kSide; round *= 2) {
      const Tile old = *this;
#pragma GCC unroll 8
      for (size_t line = 0; line < kSide / 2; ++line) {
        const Line a = old.lines[line], b = old.lines[line + kSide / 2];
        lines[2 * line] = zip<0>(a, b, std::make_index_sequence<kSide>());
        lines[2 * line + 1] = zip<kSide / 2>(a, b, std::make_index_sequence<kSide>());
      }
    }
  }

  Line lines[kSide];
};

template <class Word>
ROWFEED_KERNEL void transpose_words(const Byte* source, size_t source_stride, Byte* target, size_t target_stride,
                                    size_t lines, size_t length) {
  constexpr size_t kSide = Tile<Word>::kSide;
  // The last tile may be partly empty, and spill into the next line of the target. So it goes first.
  for (size_t first = round_up(lines, kSide); first > 0;) {
    first -= kSide;
    std::array<const Byte*, kSide> starts;
    for (size_t line = 0; line < kSide; ++line)
      starts[line] = source + std::min(first + line, lines - 1) * source_stride;
    Byte* to = target + first * sizeof(Word);
    for (size_t at = 0; at < length * sizeof(Word); at += kTileBytes) {
      Tile<Word> tile;
#pragma GCC unroll 16
      for (size_t line = 0; line < kSide; ++line) tile.lines[line] = load<typename Tile<Word>::Line>(starts[line] + at);
      tile.transpose();
#pragma GCC unroll 16
      for (size_t line = 0; line < kSide; ++line, to += target_stride) store(to, tile.lines[line]);
    }
  }
}

}  // namespace

void transpose(const Byte* source, size_t source_stride, Byte* target, size_t target_stride, size_t lines,
               size_t length, size_t width) {
  with_word(width, [&]<class Word>(Word) {
    vectorized<transpose_words<Word>>(source, source_stride, target, target_stride, lines, length);
  });
}

}  // namespace rowfeed
