#include "gather/gather.h"

#include <algorithm>

#include "base/errors.h"
#include "base/simd.h"
#include "gather/expansions.h"

namespace rowfeed {
namespace {

// The rows of expansions are listed this many at a time.
constexpr size_t kExpandedRows = 4096;
constexpr size_t kMostEntries = size_t{1} << 44;

template <class... Each>
struct Overloads : Each... {
  using Each::operator()...;
};
template <class... Each>
Overloads(Each...) -> Overloads<Each...>;

template <class Index>
ROWFEED_KERNEL size_t largest(const Index* indices, size_t count) {
  std::make_unsigned_t<Index> most = 0;
  for (size_t at = 0; at < count; ++at) most = std::max(most, static_cast<decltype(most)>(indices[at]));
  return most;
}

template <class Index>
bool are_below(std::span<const Index> indices, size_t limit) {
  return indices.empty() || vectorized<largest<Index>>(indices.data(), indices.size()) < limit;
}

// Turns the lengths after `starts[0]` into the starts of rows that follow each other.
void add_up(const Layout& layout, const std::vector<size_t>& bounds, std::span<int64_t> starts) {
  starts[0] = 0;
  for (size_t batch = 0; batch + 1 < bounds.size(); ++batch) {
    const auto lengths = starts.subspan(bounds[batch] + 1, bounds[batch + 1] - bounds[batch]);
    size_t width = layout.length;
    if (layout.is_padded && !width && !lengths.empty()) {
      width = round_up(static_cast<size_t>(std::ranges::max(lengths)), layout.multiple_of);
      if (layout.max_length) width = std::min(width, layout.max_length);
    }
    auto total = static_cast<size_t>(starts[bounds[batch]]);
    for (int64_t& length : lengths) {
      const auto own = static_cast<size_t>(length);
      total += layout.is_padded ? width : layout.max_length ? std::min(own, layout.max_length) : own;
      if (total > kMostEntries) throw OutOfMemory(total);
      length = static_cast<int64_t>(total);
    }
  }
}

}  // namespace

Recipe::Recipe(std::vector<Buffer> shared, std::vector<Program> each)
    : buffers(std::move(shared)), programs(std::move(each)) {
  for (size_t number = 0; number < buffers.size(); ++number) {
    const Buffer& buffer = buffers[number];
    const size_t width = width_of(buffer.type);
    require(buffer.blank.size() == width || buffer.blank.size() == width * buffer.width, "A blank has the wrong size.");
    for (const auto& other : {buffer.laid_out_as, buffer.rows_from}) {
      require(!other || (*other < number && buffers[*other].layout), "A buffer refers to one that has no layout.");
    }
  }
}

Gather::Gather(std::shared_ptr<const Recipe> recipe, std::vector<Segment> segments, Steps steps,
               std::shared_ptr<BufferPool> pool, size_t most_bytes, std::vector<Shared<Byte>> into)
    : recipe_(std::move(recipe)),
      segments_(std::move(segments)),
      steps_(std::move(steps)),
      pool_(std::move(pool)),
      most_bytes_(most_bytes),
      into_(std::move(into)) {
  for (const Segment& segment : segments_) {
    samples_ += std::visit([](const auto& order) { return order.size(); }, segment.order);
    texts_.push_back(segment.window->memory);
  }
  require(!steps_.bounds.empty() && !steps_.bounds.front() && std::ranges::is_sorted(steps_.bounds) &&
              samples_ <= steps_.bounds.back() && (steps_.targets.empty() || steps_.targets.size() == samples_),
          "The steps do not fit their samples.");
  require(segments_.size() < size_t{1} << (62 - kTextOffsetBits), "A gather has too many segments.");
}

bool Gather::advance(size_t) {
  Workbench bench;
  bench_ = &bench;
  try {
    gather();
  } catch (const Fault& fault) {
    fault_ = fault;
  }
  bench_ = nullptr;
  return false;
}

void Gather::gather() {
  for (Segment& segment : segments_) {
    if (const auto* permutation = std::get_if<Permutation>(&segment.order)) {
      const auto rows = std::make_shared<const std::vector<int32_t>>(permutation->evaluate());
      segment.order = Shared<const int32_t>(*rows, rows);
    }
    require(are_below<int32_t>(std::get<0>(segment.order), segment.window->samples()),
            "A sample is not in its window.");
  }
  require(are_below<int64_t>(steps_.targets, steps_.bounds.back()), "A target lies beyond the steps.");
  for (const Buffer& buffer : recipe_->buffers) outputs_.push_back({buffer, {}, {}});
  bench_->outputs = outputs_;
  lay_out(Phase::MeasureSamples);
  lay_out(Phase::MeasureExpansions);
  is_oversized_ = !allocate();
  if (is_oversized_) return;
  visit_all(Phase::Copy);
  if (samples_ < steps_.bounds.back()) blank_tail();
}

void Gather::visit_all(Phase phase) {
  size_t done = 0;
  std::vector<int32_t> first_slots;
  for (size_t number = 0; number < segments_.size(); ++number) {
    const Window& window = *segments_[number].window;
    const std::span<const int32_t> samples = std::get<0>(segments_[number].order);
    // A sample of several rows shows its first one to the copies that take a single row.
    first_slots.resize(window.sample_edges.empty() ? 0 : samples.size());
    for (size_t at = 0; at < first_slots.size(); ++at)
      first_slots[at] = static_cast<int32_t>(window.ranges_of(samples[at]).front().first);
    const int32_t* const slots = first_slots.empty() ? samples.data() : first_slots.data();
    const int64_t* const targets = steps_.targets.empty() ? nullptr : steps_.targets.data() + done;
    visit(phase, recipe_->programs.at(segments_[number].program),
          {window, number, samples.size(), 0, slots, samples.data(), nullptr, targets, done});
    done += samples.size();
  }
}

void Gather::visit(Phase phase, const Program& program, const Rows& all) {
  const bool is_measured = phase == (all.samples ? Phase::MeasureSamples : Phase::MeasureExpansions);
  for (size_t first = 0; first < all.count; first += Rows::kMost) {
    const Rows rows = all.part(first, Rows::kMost);
    if (phase == Phase::Copy) transpose_bands(program.transposed, rows, *bench_);
    for (const Copy& each : program.copies) {
      const auto* const list = std::get_if<ListCopy>(&each);
      if (list && is_measured) measure(*list, rows);
      if (phase != Phase::Copy) continue;
      std::visit(Overloads{[](const Expansion&) {}, [&](const auto& plain) { copy(plain, rows, *bench_); }}, each);
    }
  }
  for (const Copy& each : program.copies) {
    if (const auto* expansion = std::get_if<Expansion>(&each)) expand(phase, *expansion, all);
  }
}

void Gather::measure(const ListCopy& list, const Rows& rows) {
  const Output& output = outputs_[list.buffer];
  if (output.spec.layout->length) return;
  const Span* const spans = rows.window.spans(list.field);
  for (size_t row = 0; row < rows.count; ++row) {
    prefetch(spans + rows.slot(std::min(row + 32, rows.count + rows.ahead - 1)));
    output.starts[rows.target(row) + 1] = static_cast<int64_t>(spans[rows.slot(row)].size());
  }
}

void Gather::expand(Phase phase, const Expansion& expansion, const Rows& samples) {
  require(samples.samples, "An expansion cannot hold another.");
  const Output& output = outputs_[expansion.buffer];
  const Layout& layout = *output.spec.layout;
  if (phase == Phase::MeasureSamples && layout.length) return;
  require(samples.window.rows <= INT32_MAX, "Groups are limited to 2**31 - 1 rows in one window or store.");
  ExpandedRows rows;
  rows.runs = find_runs(expansion, samples);
  const auto flush = [&] {
    const uint32_t* const elements = rows.elements.empty() ? nullptr : rows.elements.data();
    const int64_t* const targets = rows.targets.empty() ? nullptr : rows.targets.data();
    visit(phase, expansion.program,
          {samples.window, samples.segment, rows.slots.size(), 0, rows.slots.data(), nullptr, elements, targets,
           rows.first_target});
    rows.clear();
  };
  Byte unused[kExpandedRows];
  for (size_t sample = 0; sample < samples.count; ++sample) {
    const size_t length = expanded_length(expansion, samples, sample), row = samples.target(sample);
    if (phase == Phase::MeasureSamples) {
      output.starts[row + 1] = static_cast<int64_t>(length);
      continue;
    }
    const size_t start = output.start(row), stop = output.start(row + 1), count = std::min(length, stop - start);
    const size_t first = layout.pads_left ? stop - count : start, skipped = layout.keeps_last ? length - count : 0;
    if (phase == Phase::Copy && count < stop - start) {
      const size_t padding = layout.pads_left ? start : start + count;
      std::memset(output.entry(padding), 0, stop - start - count);
      blank_rows(expansion.buffer, padding, padding + stop - start - count);
    }
    for (size_t done = 0; done < count; done += kExpandedRows) {
      append_rows(expansion, samples, sample, skipped + done, std::min(kExpandedRows, count - done), first + done, rows,
                  phase == Phase::Copy ? output.entry(first + done) : unused);
      if (rows.slots.size() >= kExpandedRows) flush();
    }
  }
  flush();
}

std::vector<size_t> Gather::bounds_of(const Buffer& buffer) const {
  std::vector<size_t> bounds = steps_.bounds;
  if (buffer.rows_from) {
    for (size_t& bound : bounds) bound = outputs_[*buffer.rows_from].start(bound);
  }
  return bounds;
}

void Gather::lay_out(Phase phase) {
  std::vector<Output*> varying;
  for (Output& output : outputs_) {
    if (!output.spec.layout || output.spec.rows_from.has_value() != (phase == Phase::MeasureExpansions)) continue;
    const auto starts =
        std::make_shared<std::vector<int64_t>>(bounds_of(output.spec).back() + 1, output.spec.layout->least);
    output.starts = {*starts, starts};
    varying.push_back(&output);
  }
  if (!varying.empty()) visit_all(phase);
  for (Output* output : varying) add_up(*output->spec.layout, bounds_of(output->spec), output->starts);
}

bool Gather::allocate() {
  std::vector<size_t> sizes;
  for (Output& output : outputs_) {
    const Buffer& buffer = output.spec;
    if (buffer.laid_out_as) output.starts = outputs_[*buffer.laid_out_as].starts;
    const size_t rows =
        buffer.rows_from ? static_cast<size_t>(outputs_[*buffer.rows_from].starts.back()) : steps_.bounds.back();
    const size_t entries = output.starts.empty() ? rows : static_cast<size_t>(output.starts.back());
    if (__builtin_mul_overflow(entries, output.entry_bytes(), &sizes.emplace_back())) throw OutOfMemory(SIZE_MAX);
    size_ += into_.empty() ? sizes.back() : 0;
  }
  if (size_ > most_bytes_ && steps_.bounds.size() > 2) return false;
  for (size_t number = 0; number < outputs_.size(); ++number) {
    outputs_[number].bytes = into_.empty() ? pool_->lend(sizes[number]) : into_.at(number);
    require(outputs_[number].bytes.size() == sizes[number], "An array that is to be filled has the wrong size.");
  }
  return true;
}

void Gather::blank_tail() {
  std::vector<bool> is_real(steps_.bounds.back());
  for (size_t at = 0; at < samples_; ++at)
    is_real[steps_.targets.empty() ? at : static_cast<size_t>(steps_.targets[at])] = true;
  for (size_t row = 0; row < is_real.size(); ++row) {
    if (!is_real[row]) blank_rows(std::nullopt, row, row + 1);
  }
}

void Gather::blank_rows(std::optional<size_t> level, size_t first_row, size_t stop_row) {
  for (size_t number = level ? *level + 1 : 0; number < outputs_.size(); ++number) {
    const Output& output = outputs_[number];
    if (output.spec.rows_from != level || !output.spec.width) continue;
    const size_t first = output.starts.empty() ? first_row : output.start(first_row);
    const size_t stop = output.starts.empty() ? stop_row : output.start(stop_row), width = width_of(output.spec.type);
    if (output.spec.blank.size() == width) {
      fill(output.entry(first), (stop - first) * output.spec.width, width, output.blank_bits());
    } else {
      for (size_t entry = first; entry < stop; ++entry) std::ranges::copy(output.spec.blank, output.entry(entry));
    }
    if (output.spec.layout && !level) blank_rows(number, first, stop);
  }
}

Bytes Gather::text(uint64_t reference) const {
  const Bytes memory = texts_.at(reference >> kTextOffsetBits);
  const size_t offset = reference & ((uint64_t{1} << kTextOffsetBits) - 1);
  require(offset + 4 <= memory.size() && load<uint32_t>(&memory[offset]) <= memory.size() - offset - 4,
          "A string lies outside its window.");
  return memory.subspan(offset + 4, load<uint32_t>(&memory[offset]));
}

uint64_t Gather::add_text(Bytes text) {
  const Shared<Byte> memory = reserve(4 + text.size());
  store(memory.data(), static_cast<uint32_t>(text.size()));
  std::ranges::copy(text, memory.data() + 4);
  // A gather of no segments leaves the number 0 out too, since it would make the value a null.
  texts_.resize(std::max<size_t>(texts_.size(), 1));
  texts_.emplace_back(memory, memory.owner);
  return (texts_.size() - 1) << kTextOffsetBits;
}

}  // namespace rowfeed
