// How one leaf column is stored, and the form in which a window holds it.
//
// Row stores keep this form on disk: any change to it needs a new version of their format.
#pragma once

#include <optional>
#include <vector>

#include "base/numbers.h"
#include "parquet/categories.h"

namespace rowfeed {

// A window holds a string as the offset of its uint32 size, which its bytes follow. The offset 0 is a null.
using TextOffset = uint64_t;

// Where one row's list lies in a window.
struct Span {
  static constexpr int64_t kNull = -1;

  int64_t values;  // an offset
  int64_t length;  // kNull for a null list
  int64_t marks;   // an offset, or kNull

  size_t size() const { return length > 0 ? static_cast<size_t>(length) : 0; }
};

// A mark is a byte beside a value. With Presence it is 1 where the value is present. With Levels it holds the value's
// definition level in its low bits, and its repetition level above them.
enum class Marks { None, Presence, Levels };
constexpr int kDefinitionBits = 5;

struct Leaf {
  std::optional<Type> stored;  // in the file; none for byte arrays
  std::optional<Type> type;    // in the window; none for text
  Byte max_level = 0;          // the definition level of a value that is present
  Byte list_level = 0;         // the lowest definition level of an element of the outermost list
  Byte element_level = 0;      // the same for the innermost list
  Byte depth = 0;              // how many lists it lies in

  Marks marks = Marks::None;
  std::vector<Byte> level_map;  // for Levels: the window's definition level for each of the file's
  uint64_t null_bits = 0;       // what stands in for a null
  bool nulls_allowed = true;
  std::vector<size_t> inner_shape;  // that the lists inside the outermost must have
  std::shared_ptr<const Categories> categories;
  bool only_lengths = false;  // of its lists, and no values

  size_t width() const { return type ? width_of(*type) : sizeof(TextOffset); }
};

}  // namespace rowfeed
