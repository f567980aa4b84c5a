// The fuzzer's target. Any bytes must give values or an error, and slices must give the values of the whole.
#include "column.h"

namespace rowfeed::checks {
namespace {

Shared<const Run> some_picks(Random& random, Run extent) {
  std::vector<Run> picks;
  const size_t most_gap = random.below(2) ? 4 : 300;
  for (int64_t row = extent.start + static_cast<int64_t>(random.below(2)); row < extent.stop;) {
    picks.push_back({row, std::min(row + 1 + static_cast<int64_t>(random.below(4)), extent.stop)});
    row = picks.back().stop + static_cast<int64_t>(1 + random.below(most_gap));
  }
  return shared(std::move(picks));
}

// Slices mostly go on where the last one stopped. They also leave gaps, start over, and leave a row group out.
std::vector<RowRange> next_slices(Random& random, const Table& table, std::vector<size_t>& places) {
  std::vector<RowRange> ranges;
  for (size_t group = 0; group < places.size(); ++group) {
    const size_t rows = table.rows_of(group);
    size_t& place = places[group];
    if (places.size() > 1 && !random.below(4)) continue;
    if (place == rows || !random.below(4)) place = random.below(rows);
    do {
      const size_t stop = std::min(rows, place + 1 + random.below(rows / 2 + 1));
      const Run extent{static_cast<int64_t>(std::exchange(place, stop)), static_cast<int64_t>(stop)};
      ranges.push_back({group, 0, 0, extent, random.below(3) ? Shared<const Run>() : some_picks(random, extent)});
    } while (place < rows && !random.below(4));
  }
  return ranges;
}

}  // namespace

std::optional<std::vector<uint64_t>> read_both_ways(Bytes input, bool is_sound) {
  if (input.size() < kPlanBytes) return std::nullopt;
  Random random{load<uint64_t>(input.data())};
  constexpr size_t kCacheBytes[] = {0, 1 << 10, 16 << 10, 200 << 10};
  const auto form = static_cast<Form>(input[0] % static_cast<int>(Form::Count));
  auto column = Column::open(input.subspan(kPlanBytes), form, input[1] % 4 ? 1 : 2, kCacheBytes[input[2] % 4]);
  if (!column) return std::nullopt;

  const auto whole = column->read(column->whole());
  std::vector<size_t> places(column->table().group_schemas.size());
  for (int window = 0; window < 3; ++window) {
    const auto slices = column->read(next_slices(random, column->table(), places));
    // In a damaged file, it may be that only one of the two ways meets the damage.
    CHECK(slices || !whole || !is_sound);
    if (!slices || !whole) continue;
    for (const auto& [row, hash] : *slices) CHECK(hash == (*whole)[row].second);
  }
  if (!whole) return std::nullopt;
  std::vector<uint64_t> hashes;
  for (const auto& [row, hash] : *whole) hashes.push_back(hash);
  return hashes;
}

}  // namespace rowfeed::checks

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  rowfeed::checks::read_both_ways({data, size}, false);
  return 0;
}
