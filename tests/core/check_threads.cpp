// Fills, shuffles and gathers on a pool, as a loader does. ThreadSanitizer watches it in `make test-threads`.
#include <thread>

#include "column.h"
#include "gather/gather.h"
#include "order/shuffle.h"

namespace rowfeed::checks {
namespace {

constexpr size_t kCopies = 5, kBatchRows = 40;

// A pool with its threads. The caller's tasks do nothing but end their group.
struct Crew {
  explicit Crew(size_t count) : size(count) { resume(); }

  ~Crew() {
    pool.close();
    for (std::thread& thread : threads) thread.join();
  }

  void resume() {
    while (threads.size() < size) {
      threads.emplace_back([this, shift = pool.shift()] {
        while (pool.serve(shift)) pool.end(callers);
      });
    }
  }

  void pause() {
    pool.dismiss();
    for (std::thread& thread : std::exchange(threads, {})) thread.join();
  }

  void finish(Group& group) {
    while (!group.done()) {
      if (pool.wait(group, !size)) pool.end(callers);
    }
    group.check();
  }

  size_t size;
  Pool pool;
  Group callers;
  std::vector<std::thread> threads;
};

// A band goes to one matrix, and each of its columns also to a buffer of its own.
std::shared_ptr<Recipe> recipe_for(const Block& block) {
  if (block.is_list) {
    const Field field{0, 0, 0, 1, Type::Int32, true, false, false};
    return std::make_shared<Recipe>(std::vector{Buffer{Type::Float64, 1, std::vector<Byte>(8), Layout{}}},
                                    std::vector{Program({ListCopy{0, std::nullopt, field, {}, false}})});
  }
  std::vector<Buffer> buffers;
  std::vector<Copy> copies;
  std::vector<Member> members;
  for (size_t place = 0; place < kCopies; ++place) {
    members.push_back({{place, 0, place, kCopies, Type::Int32, false, false, false}, 1, {}});
    buffers.push_back({Type::Float64, 1, std::vector<Byte>(8)});
    copies.emplace_back(MatrixCopy{place, std::nullopt, {members.back()}});
  }
  buffers.push_back({Type::Float64, kCopies, std::vector<Byte>(8)});
  copies.emplace_back(MatrixCopy{kCopies, std::nullopt, members});
  return std::make_shared<Recipe>(buffers, std::vector{Program(copies)});
}

// All values of a row are its number, and a list has that number modulo 5 of them.
void check_output(const Output& output, std::span<const int32_t> slots, const std::vector<size_t>& rows) {
  size_t done = 0;
  for (const int32_t slot : slots) {
    const size_t row = rows[static_cast<size_t>(slot)];
    for (size_t left = output.spec.layout ? row % 5 : output.spec.width; left; --left, done += sizeof(double)) {
      CHECK(load<double>(&output.bytes[done]) == static_cast<double>(row));
    }
  }
  CHECK(done == output.bytes.size());
}

void check_window(Crew& crew, Column& column, std::vector<RowRange> ranges,
                  const std::shared_ptr<BufferPool>& buffers) {
  const Filling filling = column.start(std::move(ranges));
  const auto order = std::make_shared<std::vector<int32_t>>(filling.rows.size());
  const auto group = std::make_shared<Group>();
  crew.pool.submit(group, filling.fill, false);
  crew.pool.begin(crew.callers);
  crew.pool.submit(Pool::Token{0}, false);
  crew.pool.submit(group, std::make_shared<Shuffle>(Shared<int32_t>(*order, order), 0, 1), true);
  crew.pause();
  crew.resume();
  crew.finish(*group);
  crew.finish(crew.callers);
  CHECK(!*filling.has_failed);

  const Shared<Byte>& memory = filling.window.arena->memory();
  const auto window = std::make_shared<Window>(Window{{memory, memory.owner}, filling.window.blocks, order->size()});
  const auto recipe = recipe_for(column.table().blocks.front());
  std::deque<std::tuple<std::shared_ptr<Group>, std::shared_ptr<Gather>, std::span<const int32_t>>> steps;
  for (size_t first = 0; first < order->size(); first += kBatchRows) {
    const auto slots = std::span<const int32_t>(*order).subspan(first, kBatchRows);
    const std::vector<Segment> segments{{0, window, Shared<const int32_t>(slots, order)}};
    const auto gather = std::make_shared<Gather>(recipe, segments, Gather::Steps{{0, kBatchRows}}, buffers, SIZE_MAX,
                                                 std::vector<Shared<Byte>>());
    crew.pool.submit(std::get<0>(steps.emplace_back(std::make_shared<Group>(), gather, slots)), gather, true);
  }
  // Buffers go back to their pool while the workers take others.
  for (; !steps.empty(); steps.pop_front()) {
    const auto& [step, gather, slots] = steps.front();
    crew.finish(*step);
    CHECK(!gather->fault());
    for (const Output& output : gather->take_outputs()) check_output(output, slots, filling.rows);
  }
}

struct Failing : Work {
  size_t tasks() const override { return 16; }
  bool advance(size_t) override { throw Damaged("on purpose"); }
};

struct Endless : Work {
  explicit Endless(std::shared_ptr<BufferPool> given) : buffers(std::move(given)) {}
  size_t tasks() const override { return 8; }

  bool advance(size_t task) override {
    std::ranges::fill(buffers->lend(100 * task), Byte{1});
    ++steps;
    return true;
  }

  std::shared_ptr<BufferPool> buffers;
  std::atomic<size_t> steps = 0;
};

void check_failure_and_close(size_t threads) {
  const auto buffers = std::make_shared<BufferPool>(500, nullptr);
  const auto endless = std::make_shared<Endless>(buffers);
  {
    Crew crew(threads);
    const auto failing = std::make_shared<Group>(), unfinished = std::make_shared<Group>();
    crew.pool.submit(unfinished, endless, false);
    crew.pool.submit(failing, std::make_shared<Failing>(), true);
    try {
      crew.finish(*failing);
      CHECK(!"the error was lost");
    } catch (const Damaged&) {
    }
    while (endless->steps < 100) crew.pool.wait(*unfinished, true);
    buffers->close();
  }
  CHECK(endless.use_count() == 1 && !buffers->idle_bytes());
}

}  // namespace

void check_threads(Bytes counting, Bytes counting_lists) {
  for (size_t round = 0; round < 24; ++round) {
    const size_t threads = round % 4;
    Crew crew(threads);
    const auto buffers = std::make_shared<BufferPool>(4000, nullptr);
    for (const Bytes file : {counting, counting_lists}) {
      Column column = Column::open(file, Form::Filled, kCopies, 8 << 10).value();
      for (int64_t start = 0; start < 100; start += 20) {
        std::vector<RowRange> ranges;
        for (const RowRange& whole : column.whole()) {
          ranges.push_back({whole.group, 0, 0, {start, start + 7}, {}});
          ranges.push_back({whole.group, 0, 0, {start + 7, start + 20}, {}});
        }
        check_window(crew, column, std::move(ranges), buffers);
      }
    }
    check_failure_and_close(threads);
  }
}

}  // namespace rowfeed::checks
