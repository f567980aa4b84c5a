#include "base/buffer_pool.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "base/errors.h"

namespace rowfeed {
namespace {

// All pools share one lock, so that a fork can wait for it. Freeing a buffer may need the GIL, so that is never done
// under the lock.
std::mutex& pools_mutex() {
  static std::mutex* const mutex = [] {
    const auto unlock = [] { pools_mutex().unlock(); };
    pthread_atfork([] { pools_mutex().lock(); }, unlock, unlock);
    return new std::mutex;
  }();
  return *mutex;
}

// The guard of a static variable is a lock too, so it is passed before any thread can fork.
[[maybe_unused]] const std::mutex& made_at_load = pools_mutex();

// There are four sizes to each doubling, so that buffers fit again and little of them is unused.
size_t size_class(size_t size) {
  if (size > size_t{1} << 62) throw OutOfMemory(size);
  return round_up(std::max<size_t>(size, 1), std::max(std::bit_floor(size) / 4, kCacheLine));
}

}  // namespace

struct BufferPool::Loan {
  std::weak_ptr<BufferPool> pool;
  Buffers buffer;  // just one, which moves between lists without an allocation

  ~Loan() {
    if (const auto lender = pool.lock()) lender->take_back(buffer);
  }
};

Shared<Byte> BufferPool::lend(size_t size) {
  const size_t wanted = size_class(size);
  auto loan = std::make_shared<Loan>();
  {
    const std::lock_guard lock(pools_mutex());
    const auto fits = [&](const Shared<Byte>& each) { return wanted <= each.size() && each.size() <= 2 * wanted; };
    if (const auto found = std::find_if(idle_.rbegin(), idle_.rend(), fits); found != idle_.rend()) {
      idle_bytes_ -= found->size();
      loan->buffer.splice(loan->buffer.end(), idle_, std::prev(found.base()));
    }
  }
  if (loan->buffer.empty()) loan->buffer.push_back(allocate_ ? allocate_(wanted) : reserve(wanted));
  require(loan->buffer.front().size() >= size, "The allocator has returned too few bytes.");
  loan->pool = weak_from_this();
  return {loan->buffer.front().first(size), loan};
}

void BufferPool::take_back(Buffers& returned) {
  const std::lock_guard lock(pools_mutex());
  if (returned.front().size() > idle_limit_) return;
  idle_bytes_ += returned.front().size();
  idle_.splice(idle_.end(), returned);
  while (idle_bytes_ > idle_limit_) {
    idle_bytes_ -= idle_.front().size();
    returned.splice(returned.end(), idle_, idle_.begin());
  }
}

void BufferPool::close() {
  Buffers freed;
  const std::lock_guard lock(pools_mutex());
  freed.swap(idle_);
  idle_bytes_ = idle_limit_ = 0;
}

}  // namespace rowfeed
