#include "base/numbers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

#include "base/simd.h"

namespace rowfeed {
namespace {

// These three are only stored. A cast goes through the type that `widen` returns.
enum class Bool : uint8_t {};
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

ROWFEED_KERNEL float widen(Float16 value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t magnitude = (bits & 0x7FFF) << 13;
  // Scaling by 2^112 corrects the exponent's bias. Subnormals are counted out, in case the processor flushes them.
  const float normal = std::bit_cast<float>(magnitude + (112u << 23));
  const float subnormal = static_cast<float>(static_cast<int32_t>(bits & 0x3FF)) * 0x1p-24f;
  const uint32_t finite = std::bit_cast<uint32_t>(magnitude < 0x400u << 13 ? subnormal : normal);
  return std::bit_cast<float>((magnitude >= 0x7C00u << 13 ? magnitude | 0x7F800000 : finite) | (bits & 0x8000) << 16);
}

ROWFEED_KERNEL Float16 round_to_float16(double value) {
  const auto bits = std::bit_cast<uint64_t>(value);
  const uint64_t magnitude = bits & ~(uint64_t{1} << 63);
  constexpr int kDropped = 52 - 10;
  const uint64_t halfway = (uint64_t{1} << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
  const uint64_t normal = std::min<uint64_t>(((magnitude + halfway) >> kDropped) - ((1023 - 15) << 10), 0x7C00);
  // Beside 2^28, the last bit of a double is worth as much as that of a subnormal float16.
  const uint64_t subnormal = std::bit_cast<uint64_t>(std::fabs(value) + 0x1p28) & 0x7FF;
  const uint64_t rounded = value != value ? 0x7E00 : std::fabs(value) < 0x1p-14 ? subnormal : normal;
  return static_cast<Float16>(rounded | (bits >> 63) << 15);
}

ROWFEED_KERNEL BFloat16 round_to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<BFloat16>(value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

template <class To, class From>
ROWFEED_KERNEL bool fits(From value) {
  if constexpr (std::is_same_v<To, Bool>) {
    return (value == 0) | (value == 1);
  } else if constexpr (!std::is_integral_v<To>) {
    return true;
  } else if constexpr (std::is_integral_v<From>) {
    return std::in_range<To>(value);
  } else {
    constexpr auto low = static_cast<From>(std::numeric_limits<To>::min());
    constexpr auto beyond = static_cast<From>(std::numeric_limits<To>::max() / 2 + 1) * 2;
    return value >= low && value < beyond && static_cast<From>(static_cast<To>(value)) == value;
  }
}

template <class To, class From>
ROWFEED_KERNEL To converted(From value) {
  if constexpr (std::is_same_v<To, Bool>) {
    return static_cast<Bool>(value != 0);
  } else if constexpr (std::is_same_v<To, Float16>) {
    return round_to_float16(static_cast<double>(value));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return round_to_bfloat16(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    return fits<To>(value) ? static_cast<To>(value) : 0;
  } else {
    return static_cast<To>(value);
  }
}

template <class From>
ROWFEED_KERNEL auto number_at(const Byte* values, size_t place) {
  const auto value = load<From>(values + place * sizeof(From));
  if constexpr (std::is_same_v<From, Float16>) {
    return widen(value);
  } else {
    return value;
  }
}

template <class From, class To>
ROWFEED_KERNEL bool cast_all(const Byte* __restrict source, Byte* __restrict target, size_t count) {
  unsigned misfits = 0;
  for (size_t place = 0; place < count; ++place) {
    const auto value = number_at<From>(source, place);
    misfits |= !fits<To>(value);
    store(target + place * sizeof(To), converted<To>(value));
  }
  return !misfits;
}

template <class Function>
bool with_number(Type type, Function&& function) {
  switch (type) {
    case Type::Int8:
      return function(int8_t{});
    case Type::Int16:
      return function(int16_t{});
    case Type::Int32:
      return function(int32_t{});
    case Type::Int64:
      return function(int64_t{});
    case Type::UInt16:
      return function(uint16_t{});
    case Type::UInt32:
      return function(uint32_t{});
    case Type::UInt64:
      return function(uint64_t{});
    case Type::Float16:
      return function(Float16{});
    case Type::Float32:
      return function(float{});
    case Type::Float64:
      return function(double{});
    default:
      return function(uint8_t{});
  }
}

bool try_cast(Type from, Type to, const Byte* source, Byte* target, size_t count) {
  return with_number(from, [&]<class From>(From) {
    const auto cast_to = [&]<class To>(To) {
      // Most pairs of types are rare, and AVX2 for all would double the time to compile.
      constexpr bool is_common = sizeof(To) >= 4 && !std::is_unsigned_v<To>;
      if constexpr (is_common) {
        return vectorized<cast_all<From, To>>(source, target, count);
      } else {
        return cast_all<From, To>(source, target, count);
      }
    };
    if (to == Type::Bool) return cast_to(Bool{});
    if (to == Type::BFloat16) return cast_to(BFloat16{});
    return with_number(to, cast_to);
  });
}

template <class Word>
ROWFEED_KERNEL void fill_words(Byte* target, size_t count, Word word) {
  for (size_t place = 0; place < count; ++place) store(target + place * sizeof word, word);
}

}  // namespace

size_t cast(Type from, Type to, const Byte* source, Byte* target, size_t count) {
  if (from == to) {
    if (count) std::memcpy(target, source, count * width_of(from));
    return count;
  }
  if (try_cast(from, to, source, target, count)) return count;
  size_t place = 0;
  while (try_cast(from, to, source + place * width_of(from), target, 1)) ++place;
  return place;
}

void fill(Byte* target, size_t count, size_t width, uint64_t bits) {
  with_word(width, [&]<class Word>(Word) { vectorized<fill_words<Word>>(target, count, static_cast<Word>(bits)); });
}

}  // namespace rowfeed
