// What the threads that watch the program have in common.
#pragma once

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "../boundary.h"
#include "foreign_memory.h"
#include "interpreter.h"

namespace torchblame {

constexpr size_t kMostFrames = 8192;

// torchblame's own Python thread, which writes the recording.
inline std::atomic<int64_t> ignored_thread{kNone};

// Make it its owner's last member, so that the thread has ended before the others go.
class BackgroundThread {
 public:
  std::mutex lock;  // guards `ended`, and whatever else the thread waits for
  std::condition_variable changed;
  bool ended = false;

  ~BackgroundThread() {
    {
      std::lock_guard ending(lock);
      ended = true;
    }
    changed.notify_one();
    if (thread_.joinable()) thread_.join();
  }

  // Does nothing if the system has no thread to give.
  template <class Run>
  void start(Run run) {
    sigset_t all, before;  // signals are for the program's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      thread_ = std::thread([run] {
        prctl(PR_SET_NAME, "torchblame");
        run();
      });
    } catch (const std::system_error&) {
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

 private:
  std::thread thread_;
};

// On a busy core, Linux 6.12 and later wake a thread with a short slice on time.
inline void ask_for_prompt_wakeups() {
  prctl(PR_SET_TIMERSLACK, 1000UL);
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_ns, deadline_ns, period_ns;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) == 0 &&
      attributes.policy == SCHED_OTHER) {
    attributes.runtime_ns = 100'000;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
  }
}

// With the GIL. The oldest is the main thread's, which lives as long as the interpreter.
inline const PyThreadState* oldest_thread_state() {
  PyThreadState* oldest = PyThreadState_Get();
  while (PyThreadState* older = PyThreadState_Next(oldest)) oldest = older;
  return oldest;
}

// Calls `visit(state, id)` for each of the program's Python threads, without the GIL.
template <class Visit>
void for_each_thread(ForeignMemory& memory, const PyThreadState* oldest, Visit visit) {
  constexpr size_t kMostThreads = 1024;
  const PyThreadState* state = oldest;
  for (size_t seen = 0; state && seen < kMostThreads; ++seen) {
    unsigned long id;
    PyThreadState* newer;
    memory.refresh();
    if (!memory.read(&state->native_thread_id, id) || !memory.read(&state->prev, newer)) return;
    if (int64_t(id) != ignored_thread) visit(state, int64_t(id));
    state = newer;
  }
}

// While set, samples end at this function: start-up's imports would bring in thousands of files.
inline std::atomic<const PyCodeObject*> import_code{nullptr};

inline void fold_imports(std::vector<Position>& positions) {
  if (const PyCodeObject* cut = import_code) {
    const auto import = std::find_if(positions.rbegin(), positions.rend(),
                                     [cut](const Position& at) { return at.code == cut; });
    if (import != positions.rend()) positions.erase(positions.begin(), import.base());
  }
}

}  // namespace torchblame
