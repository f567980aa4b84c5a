// The queue from which a loader's threads take their work.
//
// The threads belong to the caller, which lets each of them run `serve`. That goes from one native task to the next,
// and returns only with a task that the caller must run itself. So a worker needs the GIL only for tasks in Python.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

namespace rowfeed {

// Native work, in tasks that may run side by side.
class Work : public std::enable_shared_from_this<Work> {
 public:
  virtual ~Work() = default;
  virtual size_t tasks() const { return 1; }
  // Does a few milliseconds of a task, and returns whether the task has more to do.
  virtual bool advance(size_t task) = 0;

  // The time that all threads together have spent on it.
  double seconds() const { return std::chrono::duration<double>(std::chrono::nanoseconds(nanoseconds_)).count(); }
  // Does it all on this thread.
  void run();

 protected:
  // Adds the time until its end to `seconds`, and then publishes what the thread has streamed.
  class Timer {
   public:
    explicit Timer(Work& work) : work_(work) {}
    ~Timer();

   private:
    Work& work_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  };

 private:
  friend class Pool;
  std::atomic<int64_t> nanoseconds_ = 0;
};

// Counts the tasks that one result waits for.
class Group : public std::enable_shared_from_this<Group> {
 public:
  bool done() const { return pending_ == 0; }
  // Throws the first error of its native tasks, once. The group must be done.
  void check() {
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  friend class Pool;
  std::atomic<size_t> pending_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

class Pool {
 public:
  // The caller's own number for a task that only it can run.
  using Token = int64_t;

  Pool();
  ~Pool();

  // Urgent tasks run before all others.
  void submit(const std::shared_ptr<Group>& group, const std::shared_ptr<Work>& work, bool is_urgent);
  void submit(Token token, bool is_urgent);
  // A group waits for one more of the caller's tasks from `begin` until `end`.
  void begin(Group& group) { ++group.pending_; }
  void end(Group& group);

  // Runs tasks until there is one for the caller, or until `dismiss` or `close` ends this shift.
  std::optional<Token> serve(int64_t shift);
  int64_t shift() const { return shift_; }
  void dismiss();
  // Waits for a group, for a short time only, so that the caller can handle signals. If `helps`, it runs one task
  // instead of waiting, or returns its token.
  std::optional<Token> wait(const Group& group, bool helps);
  // Drops the queued tasks, and ends all waits.
  void close();

 private:
  struct Task {
    std::shared_ptr<Group> group;
    std::shared_ptr<Work> work;  // null for a task of the caller's
    int64_t number;              // in the work, or the token
    bool is_urgent;
  };
  struct State {
    std::mutex mutex;
    std::condition_variable for_workers, for_waiters;
    std::deque<Task> urgent, others;
    bool is_closed = false;

    std::deque<Task>& queue(bool is_urgent) { return is_urgent ? urgent : others; }
    bool has_tasks() const { return !urgent.empty() || !others.empty(); }
  };

  std::optional<Token> run_next(std::unique_lock<std::mutex>& lock);

  std::unique_ptr<State> state_ = std::make_unique<State>();
  std::atomic<int64_t> shift_ = 0;
  int process_;
};

}  // namespace rowfeed
