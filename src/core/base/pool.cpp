#include "base/pool.h"

#include <unistd.h>

#include "base/errors.h"
#include "base/simd.h"

namespace rowfeed {
namespace {

constexpr std::chrono::milliseconds kLongestWait{20};

}  // namespace

Work::Timer::~Timer() {
  finish_streaming();
  work_.nanoseconds_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start_).count();
}

void Work::run() {
  const Timer timer(*this);
  for (size_t task = 0; task < tasks(); ++task) {
    while (advance(task)) {
    }
  }
}

Pool::Pool() : process_(getpid()) {}

Pool::~Pool() {
  // In a forked child, the condition variables still count the parent's threads, and would wait for them.
  if (process_ != getpid()) static_cast<void>(state_.release());
}

void Pool::submit(const std::shared_ptr<Group>& group, const std::shared_ptr<Work>& work, bool is_urgent) {
  const size_t tasks = work->tasks();
  group->pending_ += tasks;
  {
    const std::lock_guard lock(state_->mutex);
    if (state_->is_closed) return;
    for (size_t task = 0; task < tasks; ++task) {
      state_->queue(is_urgent).push_back({group, work, static_cast<int64_t>(task), is_urgent});
    }
  }
  tasks == 1 ? state_->for_workers.notify_one() : state_->for_workers.notify_all();
}

void Pool::submit(Token token, bool is_urgent) {
  {
    const std::lock_guard lock(state_->mutex);
    if (state_->is_closed) return;
    state_->queue(is_urgent).push_back({nullptr, nullptr, token, is_urgent});
  }
  state_->for_workers.notify_one();
}

void Pool::end(Group& group) {
  if (--group.pending_) return;
  // A waiter that has seen the group unfinished holds the lock until it sleeps.
  {
    const std::lock_guard lock(state_->mutex);
  }
  state_->for_waiters.notify_all();
}

std::optional<Pool::Token> Pool::serve(int64_t shift) {
  while (true) {
    std::unique_lock lock(state_->mutex);
    const auto is_over = [&] { return state_->is_closed || shift != shift_; };
    state_->for_workers.wait(lock, [&] { return is_over() || state_->has_tasks(); });
    if (is_over()) return std::nullopt;
    if (const auto token = run_next(lock)) return token;
  }
}

std::optional<Pool::Token> Pool::wait(const Group& group, bool helps) {
  std::unique_lock lock(state_->mutex);
  const auto is_over = [&] { return state_->is_closed || group.done(); };
  if (!helps) {
    state_->for_waiters.wait_for(lock, kLongestWait, is_over);
    return std::nullopt;
  }
  state_->for_workers.wait_for(lock, kLongestWait, [&] { return is_over() || state_->has_tasks(); });
  return is_over() || !state_->has_tasks() ? std::nullopt : run_next(lock);
}

void Pool::dismiss() {
  {
    const std::lock_guard lock(state_->mutex);
    ++shift_;
  }
  state_->for_workers.notify_all();
}

void Pool::close() {
  // Freeing a task may need the GIL, so that is never done under the lock.
  std::deque<Task> urgent, others;
  {
    const std::lock_guard lock(state_->mutex);
    state_->is_closed = true;
    urgent.swap(state_->urgent);
    others.swap(state_->others);
  }
  state_->for_workers.notify_all();
  state_->for_waiters.notify_all();
}

std::optional<Pool::Token> Pool::run_next(std::unique_lock<std::mutex>& lock) {
  auto& queue = state_->queue(!state_->urgent.empty());
  Task task = std::move(queue.front());
  queue.pop_front();
  lock.unlock();
  if (!task.work) return task.number;

  bool has_more = false;
  try {
    const Work::Timer timer(*task.work);
    has_more = !task.group->has_failed_ && task.work->advance(static_cast<size_t>(task.number));
  } catch (const std::exception&) {
    if (!task.group->has_failed_.exchange(true)) task.group->error_ = std::current_exception();
  }
  if (has_more) {
    lock.lock();
    if (!state_->is_closed) state_->queue(task.is_urgent).push_front(std::move(task));
    lock.unlock();
    // This thread may turn to an urgent task first.
    state_->for_workers.notify_one();
    return std::nullopt;
  }
  // Whoever waits for the group owns the work too, and is now its last owner.
  task.work.reset();
  end(*task.group);
  return std::nullopt;
}

}  // namespace rowfeed
