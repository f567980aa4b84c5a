// The one way in which values get from a window's type to a batch's: cast, with the absent ones filled.
#pragma once

#include "base/writer.h"
#include "gather/rows.h"

namespace rowfeed {

// Values that lie back to back.
struct Values {
  const Byte* data;
  const Byte* marks;  // their presence, or null if all are there
  size_t count;
};

class Transfer {
 public:
  Transfer(const Field& field, const Missing& missing, Type to, size_t segment, Workbench& bench)
      : field_(field), missing_(missing), to_(to), segment_(segment), bench_(bench) {}

  // Whether values without marks are copied as they are.
  bool is_plain() const { return field_.type == to_ && !field_.is_text && !checks_nan(); }

  // Writes the values, and unless `mask` is null their presence. Returns a fault whose slot is the value's place.
  std::optional<Fault> operator()(Values values, Byte* target, Byte* mask) const;
  // The same for any number of values, through writers.
  std::optional<Fault> operator()(Values values, LineWriter& target, LineWriter* mask) const;

 private:
  bool checks_nan() const { return missing_.includes_nan && is_float(field_.type); }

  const Field& field_;
  const Missing& missing_;
  Type to_;
  size_t segment_;
  Workbench& bench_;
};

// Describes the value at `place`, which a cast would change.
Fault changed_value(Type type, const Byte* values, size_t place);

// Fetches the start of a list that will be copied soon. The processor's own prefetching takes over from there.
inline void prefetch_list(const Byte* values, size_t size) {
  for (size_t at = 0; at < std::min<size_t>(size, 16 * kCacheLine); at += kCacheLine) prefetch(values + at);
}

}  // namespace rowfeed
