#include "parquet/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace rowfeed {
namespace {

Unreadable last_error() { return Unreadable(std::generic_category().message(errno)); }

int64_t modified_ns(const struct stat& status) {
#ifdef __APPLE__
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

int LocalFile::descriptor() {
  if (descriptor_ >= 0) return descriptor_;
  const std::lock_guard lock(opening_);
  if (descriptor_ >= 0) return descriptor_;
  const int opened = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (opened < 0) throw last_error();
  if (struct stat status; fstat(opened, &status) || status.st_size != size_ || modified_ns(status) != modified_ns_) {
    ::close(opened);
    throw Unreadable("it has changed since the dataset was opened");
  }
  return descriptor_ = opened;
}

void LocalFile::read(std::span<Byte> target, size_t offset) {
  while (!target.empty()) {
    const ssize_t count =
        pread(descriptor(), target.data(), std::min<size_t>(target.size(), 1 << 30), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw last_error();
    if (count == 0) throw Unreadable("the file has shrunk");
    target = target.subspan(static_cast<size_t>(count));
    offset += static_cast<size_t>(count);
  }
}

void LocalFile::close() {
  if (const int opened = descriptor_.exchange(-1); opened >= 0) ::close(opened);
}

Bytes ChunkBytes::fetch(size_t position, size_t least, size_t wanted) {
  if (position > stop_ || least > stop_ - position) throw Damaged("a page lies beyond its chunk");
  if (position < held_start_ || position + least > held_stop_) {
    const size_t size = std::min(std::max(least, wanted) + kHeaderGuess, stop_ - position);
    held_stop_ = 0;
    file_.read({buffer_.room(size), size}, position);
    held_start_ = position;
    held_stop_ = position + size;
    bytes_read_ += size;
  }
  return {buffer_.data() + (position - held_start_), held_stop_ - position};
}

}  // namespace rowfeed
