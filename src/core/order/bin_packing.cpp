#include "order/bin_packing.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "base/errors.h"

namespace rowfeed {
namespace {

constexpr size_t kCandidates = 64;
// Room for more than this many of the longest document is filled without a search.
constexpr int64_t kMuchRoom = 4;
// A document that leaves at most this fraction of a row empty fits well enough.
constexpr int64_t kSnug = 256;
constexpr int64_t kWaiting = -1;

// Which totals can be made of some of the first candidates: bit n of line i is set if the first i can make n.
class SubsetSums {
 public:
  void restart(int64_t most) {
    words_ = static_cast<size_t>(most) / 64 + 1;
    bits_.assign(words_, 0);
    bits_[0] = 1;
  }

  void add(int64_t length) {
    const size_t last = bits_.size() - words_, skipped = static_cast<size_t>(length) / 64;
    const auto shift = static_cast<unsigned>(length % 64);
    bits_.resize(bits_.size() + words_);
    const uint64_t* old = &bits_[last];
    uint64_t* line = std::copy_n(old, skipped, &bits_[last + words_]) - skipped;
    uint64_t carry = 0;
    for (size_t word = skipped; word < words_; ++word) {
      line[word] = old[word] | old[word - skipped] << shift | carry;
      carry = shift ? old[word - skipped] >> (64 - shift) : 0;
    }
  }

  bool has(size_t line, int64_t total) const {
    return bits_[line * words_ + static_cast<size_t>(total) / 64] >> (total % 64) & 1;
  }

 private:
  size_t words_ = 0;
  std::vector<uint64_t> bits_;
};

// A stable radix sort, which for a few thousand lengths is several times as fast as std::stable_sort.
std::vector<size_t> longest_first(std::span<const int64_t> lengths, int64_t longest) {
  std::vector<size_t> order(lengths.size()), sorted(lengths.size());
  std::iota(order.begin(), order.end(), size_t{0});
  for (int shift = 0; longest >> shift; shift += 8) {
    const auto digit = [&](size_t document) { return 255 - static_cast<size_t>(lengths[document] >> shift & 255); };
    std::array<size_t, 257> places{};
    for (const size_t document : order) ++places[digit(document) + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    for (const size_t document : order) sorted[places[digit(document)]++] = document;
    order.swap(sorted);
  }
  return order;
}

class Packer {
 public:
  Packer(std::span<const int64_t> lengths, int64_t seq_len, std::span<int64_t> rows)
      : lengths_(lengths), seq_len_(seq_len), rows_(rows) {}

  size_t pack() {
    std::fill(rows_.begin(), rows_.end(), kWaiting);
    const auto order = longest_first(lengths_, seq_len_);
    for (size_t place = 0; place < order.size(); ++place) {
      if (!is_waiting(order[place])) continue;
      const int64_t longest = lengths_[order[place]];
      room_ = seq_len_;
      take(order[place]);
      take_in_order(kMuchRoom * longest);
      // One long document is better than several short ones, which are worth more in later rows.
      if (room_ < 2 * longest) take_snug(std::span(order).subspan(place));
      if (room_ && first_waiting_ < lengths_.size()) take_best_subset();
      ++row_;
    }
    return static_cast<size_t>(row_);
  }

 private:
  bool is_waiting(size_t document) const { return rows_[document] == kWaiting; }
  bool could_take(size_t document) const { return is_waiting(document) && lengths_[document] <= room_; }

  void take(size_t document) {
    rows_[document] = row_;
    room_ -= lengths_[document];
  }

  void take_in_order(int64_t least_room) {
    for (; first_waiting_ < lengths_.size(); ++first_waiting_) {
      if (!is_waiting(first_waiting_)) continue;
      if (room_ <= least_room) return;
      take(first_waiting_);
    }
  }

  void take_snug(std::span<const size_t> by_length) {
    const auto found = std::find_if(by_length.begin(), by_length.end(), [&](size_t each) { return could_take(each); });
    if (found != by_length.end() && room_ - lengths_[*found] <= seq_len_ / kSnug) take(*found);
  }

  void take_best_subset() {
    std::array<size_t, kCandidates> candidates;
    size_t count = 0;
    sums_.restart(room_);
    for (size_t document = first_waiting_; document < lengths_.size(); ++document) {
      if (!could_take(document)) continue;
      sums_.add(lengths_[document]);
      candidates[count++] = document;
      if (count == kCandidates || sums_.has(count, room_)) break;
    }
    int64_t total = room_;
    while (!sums_.has(count, total)) --total;
    while (count--) {
      if (sums_.has(count, total)) continue;
      take(candidates[count]);
      total -= lengths_[candidates[count]];
    }
  }

  std::span<const int64_t> lengths_;
  int64_t seq_len_;
  std::span<int64_t> rows_;
  int64_t row_ = 0, room_ = 0;
  size_t first_waiting_ = 0;
  SubsetSums sums_;
};

}  // namespace

size_t pack_rows(std::span<const int64_t> lengths, int64_t seq_len, std::span<int64_t> rows) {
  const auto fits = [&](int64_t length) { return 0 < length && length <= seq_len; };
  require(
      rows.size() == lengths.size() && seq_len < int64_t{1} << 48 && std::all_of(lengths.begin(), lengths.end(), fits),
      "Each document must have tokens, and fit a row.");
  std::vector<int64_t> numbers(Packer(lengths, seq_len, rows).pack(), kWaiting);
  int64_t count = 0;
  for (int64_t& row : rows) {
    int64_t& number = numbers[static_cast<size_t>(row)];
    if (number == kWaiting) number = count++;
    row = number;
  }
  return numbers.size();
}

}  // namespace rowfeed
