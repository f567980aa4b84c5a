// Bad input throws one of these. A caller's mistake throws std::invalid_argument.
#pragma once

#include <cstddef>
#include <exception>
#include <stdexcept>

namespace rowfeed {

// The bytes break the format. The message says how.
struct Damaged : std::runtime_error {
  using runtime_error::runtime_error;
};

// The bytes may be valid, but only PyArrow reads them.
struct Unsupported : std::runtime_error {
  using runtime_error::runtime_error;
};

// The file cannot be opened or read.
struct Unreadable : std::runtime_error {
  using runtime_error::runtime_error;
};

// A chunk holds a null, and the window has no place for one.
struct UnexpectedNull : std::exception {};

// An arena has no room left.
struct Full : std::exception {};

// The system has refused to allocate `size` bytes.
struct OutOfMemory : std::exception {
  explicit OutOfMemory(size_t wanted) : size(wanted) {}
  size_t size;
};

// Carries Ctrl-C from a callback to the thread's caller. Nothing on the way may keep it for later.
struct Interrupt {
  std::exception_ptr cause;
};

inline void require(bool condition, const char* otherwise) {
  if (!condition) [[unlikely]] {
    throw std::invalid_argument(otherwise);
  }
}

}  // namespace rowfeed
