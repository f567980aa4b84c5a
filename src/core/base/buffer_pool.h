// Buffers that are used again, since faulting in fresh pages is many times slower than copying to them.
#pragma once

#include <functional>
#include <list>

#include "base/memory.h"

namespace rowfeed {

// Any thread may use it, also in a child that was forked while another thread did.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  using Allocate = std::function<Shared<Byte>(size_t)>;

  BufferPool(size_t idle_limit, Allocate allocate) : idle_limit_(idle_limit), allocate_(std::move(allocate)) {}

  // The bytes come back to the pool when their last owner is gone.
  Shared<Byte> lend(size_t size);
  size_t idle_bytes() const { return idle_bytes_; }
  // Frees the idle buffers, and from now on those that come back.
  void close();

 private:
  struct Loan;
  using Buffers = std::list<Shared<Byte>>;

  void take_back(Buffers& returned);

  size_t idle_limit_;
  Allocate allocate_;
  Buffers idle_;  // oldest first
  std::atomic<size_t> idle_bytes_ = 0;
};

}  // namespace rowfeed
