// Each row of the result is made alone, so all but the image stays in the first cache. Its source rows are blended
// first, since that is the pass which fills whole vectors, and it leaves fewer rows to the other.
#include "image/resize.h"

#include <cmath>
#include <vector>

#include "base/errors.h"
#include "base/simd.h"

namespace rowfeed {
namespace {

constexpr size_t kChannels = 4, kPlanes = 3;

using OnePixel = float __attribute__((vector_size(16)));
using TwoPixels = float __attribute__((vector_size(32)));

// For each pixel of the result along one axis, the weights of some consecutive pixels of the source.
struct Filter {
  Filter(const Axis& axis, size_t reduction);

  size_t start, stop;  // the pixels of the source that are read
  size_t stride = 0;   // among `weights`, which are zero beyond a pixel's count
  std::vector<size_t> firsts, counts;
  std::vector<float> weights;
};

Filter::Filter(const Axis& axis, size_t reduction)
    : start(axis.start / reduction),
      stop((axis.stop + reduction - 1) / reduction),
      firsts(axis.size),
      counts(axis.size) {
  const double side = reduction, low = axis.start / side, high = axis.stop / side, step = (high - low) / axis.size;
  // A reduction has blurred the image already, so the triangle is narrower by as much variance as that has added.
  const double radius = std::sqrt(std::max(step * step - (1 - 1 / (side * side)) / 2, 1.0));
  stride = static_cast<size_t>(2 * radius) + 2;
  weights.resize(axis.size * stride);
  for (size_t at = 0; at < axis.size; ++at) {
    const double center = low + step * ((axis.is_reversed ? axis.size - 1 - at : at) + 0.5);
    firsts[at] = static_cast<size_t>(std::clamp<double>(center - radius + 0.5, start, stop - 1));
    counts[at] = static_cast<size_t>(std::clamp<double>(center + radius + 0.5, firsts[at] + 1, stop)) - firsts[at];
    const std::span<float> own(&weights[at * stride], counts[at]);
    double total = 0;
    for (size_t tap = 0; tap < own.size(); ++tap) {
      const double left = firsts[at] + tap, inside = std::min(left + 1, high) - std::max(left, low);
      total += own[tap] = inside * std::max(1 - std::abs(left + 0.5 - center) / radius, 0.0);
    }
    for (float& weight : own) weight /= static_cast<float>(total);
  }
}

// Sets or adds to `sums` the weighted bytes of `Rows` rows.
template <size_t Rows, bool Adds>
ROWFEED_KERNEL void blend(const Byte* __restrict rows, size_t stride, const float* __restrict weights,
                          float* __restrict sums, size_t size) {
  for (size_t at = 0; at < size; ++at) {
    float sum = weights[0] * rows[at];
    for (size_t row = 1; row < Rows; ++row) sum += weights[row] * rows[row * stride + at];
    sums[at] = Adds ? sums[at] + sum : sum;
  }
}

ROWFEED_KERNEL void blend_rows(const Byte* rows, size_t stride, std::span<const float> weights, float* sums,
                               size_t size) {
  size_t done = weights.size() == 1 ? 1 : 2 + weights.size() % 2;
  if (done == 1) blend<1, false>(rows, stride, weights.data(), sums, size);
  if (done == 2) blend<2, false>(rows, stride, weights.data(), sums, size);
  if (done == 3) blend<3, false>(rows, stride, weights.data(), sums, size);
  for (; done < weights.size(); done += 2) blend<2, true>(rows + done * stride, stride, &weights[done], sums, size);
}

// The filter along a row, with each weight repeated for a pixel's channels, and as many pairs for each pixel.
struct RowFilter {
  explicit RowFilter(const Filter& filter) : pairs((std::ranges::max(filter.counts) + 1) / 2) {
    weights.resize(filter.firsts.size() * pairs * 2 * kChannels);
    for (size_t at = 0; at < filter.firsts.size(); ++at) {
      offsets.push_back((filter.firsts[at] - filter.start) * kChannels);
      for (size_t tap = 0; tap < filter.counts[at]; ++tap) {
        std::fill_n(&weights[(at * pairs * 2 + tap) * kChannels], kChannels, filter.weights[at * filter.stride + tap]);
      }
    }
  }

  size_t pairs;
  std::vector<size_t> offsets;
  std::vector<float> weights;
};

ROWFEED_KERNEL TwoPixels load_pair(const float* values, size_t pair) {
  return load<TwoPixels>(reinterpret_cast<const Byte*>(values) + pair * sizeof(TwoPixels));
}

ROWFEED_KERNEL void blend_pairs(const float* row, const RowFilter& filter, size_t pairs, float* sums) {
  const float* weights = filter.weights.data();
  for (const size_t offset : filter.offsets) {
    TwoPixels sum = load_pair(row + offset, 0) * load_pair(weights, 0);
    for (size_t pair = 1; pair < pairs; ++pair) sum += load_pair(row + offset, pair) * load_pair(weights, pair);
    const OnePixel both = OnePixel{sum[0], sum[1], sum[2], sum[3]} + OnePixel{sum[4], sum[5], sum[6], sum[7]};
    std::memcpy(sums, &both, sizeof both);
    sums += kChannels;
    weights += pairs * 2 * kChannels;
  }
}

ROWFEED_KERNEL void blend_columns(const float* row, const RowFilter* filter, float* sums) {
  // The usual counts are constants, so that their loops are unrolled.
  if (filter->pairs == 1) return blend_pairs(row, *filter, 1, sums);
  if (filter->pairs == 2) return blend_pairs(row, *filter, 2, sums);
  if (filter->pairs == 3) return blend_pairs(row, *filter, 3, sums);
  blend_pairs(row, *filter, filter->pairs, sums);
}

// No weight is negative, but many rounded ones can add up to over one.
ROWFEED_KERNEL void round_to_bytes(const float* __restrict sums, Byte* __restrict bytes, size_t size) {
  for (size_t at = 0; at < size; ++at) bytes[at] = static_cast<Byte>(std::min(static_cast<int>(sums[at] + 0.5f), 255));
}

ROWFEED_KERNEL void split_channels(const Byte* __restrict pixels, size_t count, Byte* __restrict to, size_t plane_size,
                                   size_t step) {
  for (size_t plane = 0; plane < kPlanes; ++plane) {
    for (size_t at = 0; at < count; ++at) {
      to[plane * plane_size + at * step] = static_cast<Byte>(load<uint32_t>(pixels + at * kChannels) >> 8 * plane);
    }
  }
}

ROWFEED_KERNEL void split_row(const Byte* pixels, size_t count, Byte* to, size_t plane_size) {
  split_channels(pixels, count, to, plane_size, 1);
}

}  // namespace

void resize(const Pixels& pixels, const Axis& x, const Axis& y, bool transposes, std::span<Byte> planes) {
  require(pixels.width && pixels.reduction && x.start < x.stop && y.start < y.stop, "An image or its box is empty.");
  require(x.size && y.size && planes.size() == kPlanes * x.size * y.size, "The planes have the wrong size.");
  const size_t stride = pixels.width * kChannels, height = pixels.data.size() / stride;
  require(x.stop <= pixels.width * pixels.reduction && y.stop <= height * pixels.reduction, "A box leaves its image.");

  const Filter across(x, pixels.reduction), down(y, pixels.reduction);
  const RowFilter along(across);
  const size_t row_size = (across.stop - across.start) * kChannels, plane_size = x.size * y.size;
  // The last pixels' pairs reach past the row, with weights of zero.
  std::vector<float> row(row_size + along.pairs * 2 * kChannels), sums(x.size * kChannels);
  std::vector<Byte> rounded(sums.size());
  for (size_t at = 0; at < y.size; ++at) {
    const Byte* const rows = pixels.data.data() + down.firsts[at] * stride + across.start * kChannels;
    const std::span<const float> weights(&down.weights[at * down.stride], down.counts[at]);
    vectorized<blend_rows>(rows, stride, weights, row.data(), row_size);
    vectorized<blend_columns>(row.data(), &along, sums.data());
    vectorized<round_to_bytes>(sums.data(), rounded.data(), sums.size());
    if (transposes) {
      split_channels(rounded.data(), x.size, &planes[at], plane_size, y.size);
    } else {
      vectorized<split_row>(rounded.data(), x.size, &planes[at * x.size], plane_size);
    }
  }
}

}  // namespace rowfeed
