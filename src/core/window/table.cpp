#include "window/table.h"

namespace rowfeed {

void Bookmarks::move_on(const std::vector<size_t>& groups) {
  beyond_cache_ = 0;
  for (const auto& [group, bookmarks] : groups_) {
    for (const Bookmark& each : bookmarks) {
      if (each.place) beyond_cache_ += each.place->held() - std::min(each.place->held(), each.charged);
    }
  }
  decltype(groups_) next;
  for (const size_t group : groups) {
    if (auto known = groups_.extract(group)) {
      next.insert(std::move(known));
    } else {
      next.try_emplace(group, table_->fields());
    }
  }
  // The cache can only be emptied whole, so that waits for a row group to leave it.
  if (!groups_.empty()) {
    cache_.reset();
    for (auto& [group, bookmarks] : next) {
      for (Bookmark& bookmark : bookmarks) bookmark.forget_cache();
    }
  }
  groups_ = std::move(next);
}

Bookmark* Bookmarks::find(size_t group, size_t field) {
  const auto found = groups_.find(group);
  return found == groups_.end() ? nullptr : &found->second.at(field);
}

}  // namespace rowfeed
