// Copies rows of one width. They are put together in the cache, and then written out in whole cache lines.
#include "base/transpose.h"
#include "gather/transfer.h"

namespace rowfeed {
namespace {

constexpr size_t kStageBytes = 16 << 10;
// A longer list goes straight to its buffer.
constexpr size_t kWideRow = 512;
constexpr size_t kRowsAhead = 96, kListsAhead = 48;

// Copies from kSize to twice as many bytes, in two moves that may overlap.
template <size_t kSize, bool kIsExact, class Source>
ROWFEED_KERNEL void move_rows(Source source, size_t rows, size_t size, Byte* target, size_t stride) {
  for (size_t row = 0; row < rows; ++row, target += stride) {
    const Byte* const from = source(row);
    std::memcpy(target, from, kSize);
    if (!kIsExact) std::memcpy(target + size - kSize, from + size - kSize, kSize);
  }
}

// Copies `size` bytes from each `source(row)` to rows that lie `stride` apart.
template <class Source>
void copy_rows(Source source, size_t rows, size_t size, Byte* target, size_t stride) {
  if (size == 1) return move_rows<1, true>(source, rows, size, target, stride);
  if (size == 4) return move_rows<4, true>(source, rows, size, target, stride);
  if (size == 8) return move_rows<8, true>(source, rows, size, target, stride);
  if (size > 64 || !size) {
    for (size_t row = 0; row < rows; ++row) std::memcpy(target + row * stride, source(row), size);
    return;
  }
  if (size > 32) return move_rows<32, false>(source, rows, size, target, stride);
  if (size > 16) return move_rows<16, false>(source, rows, size, target, stride);
  if (size > 8) return move_rows<8, false>(source, rows, size, target, stride);
  if (size > 4) return move_rows<4, false>(source, rows, size, target, stride);
  move_rows<2, false>(source, rows, size, target, stride);
}

// The rows of a band, by their slots. Each row prefetches one that comes later.
struct FromBand {
  const Byte* band;
  size_t stride, size;
  const int32_t* slots;
  size_t last;

  FromBand(const Byte* first, size_t row_bytes, size_t wanted, const Rows& rows)
      : band(first), stride(row_bytes), size(wanted), slots(rows.slots), last(rows.count + rows.ahead - 1) {}

  ROWFEED_KERNEL const Byte* operator()(size_t row) const {
    const Byte* const coming = band + static_cast<size_t>(slots[std::min(row + kRowsAhead, last)]) * stride;
    prefetch(coming);
    prefetch(coming + size - 1);
    return band + static_cast<size_t>(slots[row]) * stride;
  }
};

struct FromPlaces {
  const Byte* const* places;
  ROWFEED_KERNEL const Byte* operator()(size_t row) const { return places[row]; }
};

// Each row prefetches one that comes later.
struct FromComingPlaces {
  const Byte* const* places;
  size_t size, last;

  ROWFEED_KERNEL const Byte* operator()(size_t row) const {
    const size_t coming = std::min(row + kListsAhead, last);
    // A list that follows the one before it starts in a line that is on its way.
    if (!coming || places[coming] != places[coming - 1] + size) prefetch(places[coming]);
    prefetch_list(places[coming] + (size - 1) % kCacheLine, size);
    return places[row];
  }
};

struct FromMatrix {
  const Byte* first;
  size_t stride;
  ROWFEED_KERNEL const Byte* operator()(size_t row) const { return first + row * stride; }
};

ROWFEED_KERNEL void standardize(double* __restrict values, size_t rows, size_t width, const double* __restrict means,
                                const double* __restrict deviations) {
  for (size_t row = 0; row < rows; ++row, values += width) {
    for (size_t at = 0; at < width; ++at) values[at] = (values[at] - means[at]) / deviations[at];
  }
}

void write_out(const Output& output, const Rows& rows, const Byte* staged) {
  const size_t size = output.entry_bytes();
  if (!rows.targets) return stream(output.entry(rows.first_target), staged, rows.count * size);
  for (size_t row = 0, stop; row < rows.count; row = stop) {
    for (stop = row + 1; stop < rows.count && rows.target(stop) == rows.target(row) + stop - row;) ++stop;
    stream(output.entry(rows.target(row)), staged + row * size, (stop - row) * size);
  }
}

class MatrixCopier {
 public:
  MatrixCopier(const MatrixCopy& matrix, const Rows& rows, Workbench& bench)
      : matrix_(matrix),
        rows_(rows),
        bench_(bench),
        output_(bench.outputs[matrix.buffer]),
        width_(output_.spec.width),
        staged_(matrix.staged.value_or(output_.spec.type)) {}

  void copy_staged() {
    const size_t values = rows_.count * width_;
    Byte* const stage = bench_.stage.room(values * width_of(staged_));
    Byte* const mask = matrix_.mask ? bench_.mask_stage.room(values) : nullptr;
    if (mask) std::memset(mask, 1, values);
    const Byte* done = stage;
    size_t column = 0;
    for (const Member& member : matrix_.members) {
      if (const Byte* whole = add(member, stage + column * width_of(staged_), mask ? mask + column : nullptr))
        done = whole;
      column += member.count;
    }
    if (!matrix_.means.empty()) {
      if (done != stage) std::memcpy(stage, done, values * sizeof(double));
      vectorized<standardize>(reinterpret_cast<double*>(stage), rows_.count, width_, matrix_.means.data(),
                              matrix_.deviations.data());
      done = stage;
    }
    write_out(output_, rows_, staged_ == output_.spec.type ? done : cast_stage(done));
    if (mask) write_out(bench_.outputs[*matrix_.mask], rows_, mask);
  }

  void copy_wide_lists() {
    const Member& member = matrix_.members.front();
    const Transfer transfer(member.field, member.missing, staged_, rows_.segment, bench_);
    LineWriter writer(output_.entry(0));
    for (size_t row = 0; row < rows_.count; ++row) {
      if (const Span& next = span_at(member, std::min(row + 1, rows_.count + rows_.ahead - 1)); next.length > 0) {
        prefetch_list(rows_.window.memory.data() + next.values, next.size());
      }
      writer.seek(output_.entry(rows_.target(row)));
      if (const auto fault = transfer(list_of(member, row), writer, nullptr)) fail(*fault, member, row, 0);
    }
  }

 private:
  [[noreturn]] void fail(const Fault& fault, const Member& member, size_t row, size_t place) const {
    const size_t field = member.field.number + (member.field.is_list ? 0 : place);
    throw fault.at(rows_.segment, rows_.slot(row), field, matrix_.buffer);
  }

  const Span& span_at(const Member& member, size_t row) const {
    const Span* const spans = rows_.window.spans(member.field);
    prefetch(spans + rows_.slot(std::min(row + kRowsAhead, rows_.count + rows_.ahead - 1)));
    return spans[rows_.slot(row)];
  }

  // A null list is one of zeros, none of which is present.
  Values list_of(const Member& member, size_t row) {
    const Span& span = span_at(member, row);
    const size_t width = width_of(member.field.type), skipped = rows_.elements ? rows_.elements[row] * member.count : 0;
    if (span.length == Span::kNull) {
      const Byte* const zeros = constants(member).first;
      return {zeros, zeros, member.count};
    }
    if (!rows_.elements && span.size() != member.count) {
      fail({.kind = Fault::Kind::WrongLength, .length = span.size(), .expected = member.count}, member, row, 0);
    }
    const Byte* const memory = rows_.window.memory.data();
    return {memory + span.values + skipped * width, span.marks < 0 ? nullptr : memory + span.marks + skipped,
            member.count};
  }

  // Copies neighbours' lists while it fetches later ones. Returns false if any has marks or another length.
  bool copy_even_lists(const Member& member, Byte* stage, size_t stride) const {
    if (rows_.window.even_lists.empty() || rows_.elements || !member.count) return false;
    const EvenLists& even = rows_.window.even_lists[member.field.block / 2];
    const Span* const spans = rows_.window.spans(member.field);
    const Byte* const memory = rows_.window.memory.data();
    const size_t count = rows_.count, length = member.count, size = length * width_of(member.field.type);
    const Byte* places[Rows::kMost + kListsAhead];
    const size_t last = count + std::min(rows_.ahead, kListsAhead) - 1;
    for (size_t row = 0; row <= last; ++row) {
      int64_t offset = even.find(spans, rows_.slot(row), length, size);
      if (offset < 0) {
        const Span& span = spans[rows_.slot(row)];
        if (span.size() != length || span.marks >= 0) return false;
        offset = span.values;
      }
      places[row] = memory + offset;
    }
    copy_rows(FromComingPlaces{places, size, last}, count, size, stage, stride);
    return true;
  }

  // Returns as many zeros as a member's values take, and as many ones as its marks.
  std::pair<const Byte*, const Byte*> constants(const Member& member) {
    const size_t size = member.count * width_of(member.field.type);
    Byte* const zeros = bench_.constants.room(size + member.count);
    if (std::exchange(has_constants_of_, &member) != &member) {
      std::memset(zeros, 0, size);
      std::memset(zeros + size, 1, member.count);
    }
    return {zeros, zeros + size};
  }

  // Puts a member into the stage. If it is all there is, and lies ready elsewhere, that place is returned instead.
  const Byte* add(const Member& member, Byte* stage, Byte* mask) {
    const Field& field = member.field;
    const size_t count = member.count, size = count * width_of(field.type), stride = width_ * width_of(staged_);
    const Transfer transfer(field, member.missing, staged_, rows_.segment, bench_);
    const Byte *places[Rows::kMost], *marks_places[Rows::kMost];
    if (field.is_list && transfer.is_plain() && copy_even_lists(member, stage, stride)) return nullptr;
    bool has_marks = field.has_marks && !field.is_list;
    for (size_t row = 0; field.is_list && row < rows_.count; ++row) {
      const Values list = list_of(member, row);
      prefetch_list(places[row] = list.data, size + kCacheLine - 1);
      has_marks |= (marks_places[row] = list.marks) != nullptr;
    }
    const Byte* const column = transposed_column(member);
    const auto pick = [&](Byte* target, size_t target_stride) {
      if (field.is_list) return copy_rows(FromPlaces{places}, rows_.count, size, target, target_stride);
      if (column) return copy_rows(FromMatrix{column, size}, rows_.count, size, target, target_stride);
      copy_rows(FromBand(rows_.window.values(field), field.stride(), size, rows_), rows_.count, size, target,
                target_stride);
    };
    if (transfer.is_plain() && !has_marks) {
      if (column && width_ == 1) return column;
      pick(stage, stride);
      return nullptr;
    }

    Values values{column, nullptr, rows_.count * count};
    if (!column) {
      Byte* const picked = bench_.picked.room(rows_.count * size);
      pick(picked, size);
      values.data = picked;
    }
    if (has_marks) values.marks = pick_marks(member, marks_places);
    const bool is_whole_row = count == width_;
    Byte* const converted = is_whole_row ? stage : bench_.converted.room(values.count * width_of(staged_));
    Byte* const presence = is_whole_row || !mask ? mask : bench_.converted_mask.room(values.count);
    if (const auto fault = transfer(values, converted, presence))
      fail(*fault, member, fault->slot / count, fault->slot % count);
    if (is_whole_row) return nullptr;
    copy_rows(FromMatrix{converted, count * width_of(staged_)}, rows_.count, count * width_of(staged_), stage, stride);
    if (mask) copy_rows(FromMatrix{presence, count}, rows_.count, count, mask, width_);
    return nullptr;
  }

  const Byte* pick_marks(const Member& member, const Byte** places) {
    const size_t count = member.count;
    Byte* const marks = bench_.picked_marks.room(rows_.count * count);
    if (member.field.is_list) {
      std::replace(places, places + rows_.count, static_cast<const Byte*>(nullptr), constants(member).second);
      copy_rows(FromPlaces{places}, rows_.count, count, marks, count);
    } else {
      copy_rows(FromBand(rows_.window.marks(member.field), member.field.fields, count, rows_), rows_.count, count,
                marks, count);
    }
    return marks;
  }

  const Byte* transposed_column(const Member& member) const {
    if (member.count != 1) return nullptr;
    for (const auto& [block, columns] : bench_.columns) {
      if (block != member.field.block) continue;
      const auto skipped = static_cast<size_t>(rows_.slots - bench_.columns_start);
      return columns + (member.field.place * (Rows::kMost + kTileBytes) + skipped) * width_of(member.field.type);
    }
    return nullptr;
  }

  const Byte* cast_stage(const Byte* stage) {
    const size_t values = rows_.count * width_;
    Byte* const finished = bench_.finished.room(rows_.count * output_.entry_bytes());
    const size_t misfit = cast(staged_, output_.spec.type, stage, finished, values);
    if (misfit == values) return finished;
    const Member* member = matrix_.members.data();
    size_t place = misfit % width_;
    for (; place >= member->count; ++member) place -= member->count;
    fail(changed_value(staged_, stage, misfit), *member, misfit / width_, place);
  }

  const MatrixCopy& matrix_;
  const Rows& rows_;
  Workbench& bench_;
  const Output& output_;
  size_t width_;
  Type staged_;
  const Member* has_constants_of_ = nullptr;
};

}  // namespace

void transpose_bands(const std::vector<Field>& bands, const Rows& rows, Workbench& bench) {
  bench.columns.clear();
  if (bands.empty()) return;
  // A band has at most a cache line of values, and the last tile may add to them.
  constexpr size_t kBandBytes = (kCacheLine + kTileBytes) * (Rows::kMost + kTileBytes);
  Byte* columns = bench.transposed.room(bands.size() * kBandBytes);
  Byte* const picked = bench.picked.room(rows.count * kCacheLine);
  for (const Field& field : bands) {
    const size_t stride = field.stride(), width = width_of(field.type);
    const Byte* const band = rows.window.values(field) - field.place * width;
    copy_rows(FromBand(band, stride, stride, rows), rows.count, stride, picked, stride);
    transpose(picked, stride, columns, (Rows::kMost + kTileBytes) * width, rows.count, field.fields, width);
    bench.columns.emplace_back(field.block, std::exchange(columns, columns + kBandBytes));
  }
  bench.columns_start = rows.slots;
}

void copy(const MatrixCopy& matrix, const Rows& rows, Workbench& bench) {
  const Output& output = bench.outputs[matrix.buffer];
  if (!output.spec.width) return;
  if (matrix.members.size() == 1 && output.entry_bytes() >= kWideRow && !matrix.mask && !matrix.staged) {
    if (matrix.members.front().field.is_list) return MatrixCopier(matrix, rows, bench).copy_wide_lists();
  }
  // A power of two keeps the parts on whole cache lines.
  const size_t step = std::bit_floor(std::max<size_t>(kStageBytes / output.entry_bytes(), 1));
  for (size_t first = 0; first < rows.count; first += step) {
    const Rows some = rows.part(first, step);
    MatrixCopier(matrix, some, bench).copy_staged();
  }
}

}  // namespace rowfeed
