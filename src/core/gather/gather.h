// Gathers the samples of some steps from their windows into batches, for all sources and lanes at once.
//
// A program runs on about a hundred rows at a time, so that each row of a window is fetched from memory once. Each row
// goes to the row of the buffers that its target names, so the rows of several lanes and sources land interleaved.
#pragma once

#include "base/buffer_pool.h"
#include "base/pool.h"
#include "gather/rows.h"
#include "order/permutation.h"

namespace rowfeed {

// The buffers that all sources share, and each source's program.
struct Recipe {
  Recipe(std::vector<Buffer> shared, std::vector<Program> each);

  std::vector<Buffer> buffers;
  std::vector<Program> programs;
};

// Samples of one window, in the order in which they are served.
struct Segment {
  size_t program;
  std::shared_ptr<const Window> window;
  std::variant<Shared<const int32_t>, Permutation> order;
};

class Gather : public Work {
 public:
  struct Steps {
    std::vector<size_t> bounds;  // step i is rows bounds[i] to bounds[i + 1], with any that pad the tail
    // The row of each sample of all segments in turn. If it is empty, they count up.
    Shared<const int64_t> targets;
  };

  // With `into`, which has bytes for each buffer, nothing is borrowed. Several steps may take at most `most_bytes`.
  Gather(std::shared_ptr<const Recipe> recipe, std::vector<Segment> segments, Steps steps,
         std::shared_ptr<BufferPool> pool, size_t most_bytes, std::vector<Shared<Byte>> into);

  bool advance(size_t) override;

  // These three are for when it is done. The buffers are filled unless it is oversized or has a fault.
  bool is_oversized() const { return is_oversized_; }
  const std::optional<Fault>& fault() const { return fault_; }
  // Hands over the buffers.
  std::vector<Output> take_outputs() { return std::move(outputs_); }
  size_t size() const { return size_; }

  // Returns the string that a value in a buffer stands for, which must not be null.
  Bytes text(uint64_t reference) const;
  // Returns where that string lies, without touching it.
  const Byte* text_start(uint64_t reference) const {
    return texts_.at(reference >> kTextOffsetBits).data() + reference % (uint64_t{1} << kTextOffsetBits);
  }
  // Returns the value for a string that no window holds.
  uint64_t add_text(Bytes text);

 private:
  enum class Phase { MeasureSamples, MeasureExpansions, Copy };

  void gather();
  void visit_all(Phase phase);
  void visit(Phase phase, const Program& program, const Rows& all);
  void measure(const ListCopy& list, const Rows& rows);
  void expand(Phase phase, const Expansion& expansion, const Rows& samples);
  std::vector<size_t> bounds_of(const Buffer& buffer) const;
  // Gives the buffers of samples, or those of expansions, their starts.
  void lay_out(Phase phase);
  bool allocate();
  void blank_tail();
  void blank_rows(std::optional<size_t> level, size_t first, size_t stop);

  std::shared_ptr<const Recipe> recipe_;
  std::vector<Segment> segments_;
  Steps steps_;
  std::shared_ptr<BufferPool> pool_;
  size_t most_bytes_;
  std::vector<Shared<Byte>> into_;

  std::vector<Output> outputs_;
  Workbench* bench_ = nullptr;
  size_t samples_ = 0, size_ = 0;
  bool is_oversized_ = false;
  std::optional<Fault> fault_;
  std::vector<Shared<const Byte>> texts_;  // each segment's memory, and then the added strings
};

}  // namespace rowfeed
