#include "base/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "base/errors.h"
#include "base/threshold.h"

#ifdef ROWFEED_SANITIZED
#include <sanitizer/asan_interface.h>
#endif

namespace rowfeed {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kMostBytes = size_t{1} << 46;
// Sanitizers watch only the heap.
constexpr size_t kLeastMapped = threshold(256 << 10, kMostBytes);

}  // namespace

Memory::Memory(size_t size, size_t expected) : size_(size) {
  if (size >= kMostBytes) throw OutOfMemory(size);
  if (size < kLeastMapped) {
    void* start = nullptr;
    if (posix_memalign(&start, kCacheLine, size + kSlack)) throw OutOfMemory(size);
    data_ = static_cast<Byte*>(start);
    return;
  }
  const size_t alignment = size >= kHugePage ? kHugePage : kCacheLine;
  const size_t mapped = size + kSlack + alignment;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw OutOfMemory(size);
  mapping_ = {static_cast<Byte*>(start), mapped};
  data_ = mapping_.data() + (0 - reinterpret_cast<uintptr_t>(start)) % alignment;
#ifdef MADV_HUGEPAGE
  // Huge pages are faulted in far faster. One that reached beyond the buffer would waste memory.
  const size_t huge = std::min(size, expected) / kHugePage * kHugePage;
  if (huge) madvise(data_, huge, MADV_HUGEPAGE);
  // Some systems give huge pages unasked.
  if (expected < size) madvise(data_ + huge, size - huge, MADV_NOHUGEPAGE);
#endif
}

Memory::~Memory() {
  if (mapping_.empty()) {
    std::free(data_);
  } else {
    munmap(mapping_.data(), mapping_.size());
  }
}

Shared<Byte> reserve(size_t size, size_t expected) {
  auto memory = std::make_shared<Memory>(size, expected);
  return {{memory->data(), size}, memory};
}

void Scratch::grow(size_t size, size_t kept) {
  if (!kept) memory_ = Memory();
  // A chunk's pages differ a little in size.
  Memory grown(size + std::min(size / 4, threshold(1 << 20, 0)));
  if (kept) std::memcpy(grown.data(), memory_.data(), kept);
  memory_ = std::move(grown);
}

Arena::Arena(Shared<Byte> memory, size_t used)
    : memory_(std::move(memory)), end_(memory_.size() - kSlack), next_(used) {
  require(kHeader <= used && used + kSlack <= memory_.size(), "An arena needs room for its header and its slack.");
}

std::optional<size_t> Arena::try_claim(size_t size) {
  size_t start = next_.load();
  do {
    if (size > end_ - start || round_up(size, kCacheLine) > end_ - start) return std::nullopt;
  } while (!next_.compare_exchange_weak(start, start + round_up(size, kCacheLine)));
#ifdef ROWFEED_SANITIZED
  ASAN_UNPOISON_MEMORY_REGION(data() + start, size);
#endif
  return start;
}

size_t Arena::claim(size_t size) {
  if (const auto start = try_claim(size)) return *start;
  throw Full();
}

void Arena::reset() {
  most_used_ = held();
  next_ = kHeader;
}

size_t Arena::held() const { return std::max(most_used_, used()); }

}  // namespace rowfeed
