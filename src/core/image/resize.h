// Crops, resizes and turns an image in one pass, with the antialiasing triangle filter that Pillow calls bilinear.
#pragma once

#include "base/bytes.h"

namespace rowfeed {

// What becomes of one axis of an image.
struct Axis {
  size_t start, stop;  // the part that is kept, in the pixels of the file
  size_t size;         // the pixels that it becomes
  bool is_reversed;
};

// An image whose pixels have four bytes: red, green, blue and one that is not used.
struct Pixels {
  Bytes data;
  size_t width;
  size_t reduction;  // each pixel is the mean of a square of the file's pixels, with sides of this length
};

// Writes three planes of `y.size` rows and `x.size` columns, or with `transposes` of `x.size` rows.
void resize(const Pixels& pixels, const Axis& x, const Axis& y, bool transposes, std::span<Byte> planes);

}  // namespace rowfeed
