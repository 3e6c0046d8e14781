// Finds where Python spends the time between operators.
//
// A sampler that waited for the GIL would wake mostly where an operator releases it. This one
// copies other threads' frames as they run, and drops the few samples that come out torn.
#pragma once

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>

#include <chrono>
#include <condition_variable>
#include <random>
#include <thread>

#include "foreign_memory.h"
#include "operators.h"

namespace torchblame {

struct SampleEvent {
  Ticks at, weight;
  int32_t thread, stack;
};

class Sampler {
 public:
  Log<SampleEvent> events;
  // While set, stacks end at this function: start-up's imports would bring in thousands of files.
  std::atomic<const PyCodeObject*> import_code{nullptr};
  std::atomic<int64_t> ignored_thread{kNone};

  // `known` is any thread state that outlives the sampler; the others are reached from it.
  Sampler(const PyThreadState* known, bool through_pipe) : known_(known), memory_(through_pipe) {
    sigset_t all, before;  // signals are for the program's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      thread_ = std::thread([this] { run(); });
    } catch (const std::system_error&) {
      // With no samples, Python time is reported as unexplained.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  ~Sampler() {
    set_state(kEnded);
    if (thread_.joinable()) thread_.join();
  }

  void resume() { set_state(kRunning); }
  void pause() { set_state(kPaused); }

 private:
  enum State { kPaused, kRunning, kEnded };
  static constexpr size_t kMostFrames = 8192, kMostThreads = 1024;

  void set_state(State state) {
    {
      std::lock_guard lock(state_lock_);
      state_ = state;
      previous_tick_ = ticks();
    }
    changed_.notify_one();
  }

  // On a busy core, Linux 6.12 and later wake a thread with a short slice on time.
  static void ask_for_prompt_wakeups() {
    prctl(PR_SET_NAME, "torchblame");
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

  void run() {
    ask_for_prompt_wakeups();
    std::minstd_rand random(static_cast<uint32_t>(ticks()));
    // Jitter keeps the samples from locking on to a loop's period.
    std::uniform_int_distribution<int> microseconds(500, 1500);
    std::unique_lock lock(state_lock_);
    while (state_ != kEnded) {
      if (state_ == kPaused) {
        changed_.wait(lock);
        continue;
      }
      changed_.wait_for(lock, std::chrono::microseconds(microseconds(random)));
      if (state_ != kRunning) continue;
      const Ticks now = ticks();
      const Ticks weight = now - std::exchange(previous_tick_, now);
      lock.unlock();
      quietly([&] { sample_threads(weight); });
      lock.lock();
    }
  }

  void sample_threads(Ticks weight) {
    for (const auto link : {&PyThreadState::next, &PyThreadState::prev}) {
      const PyThreadState* address = known_;
      for (size_t seen = 0; address && seen < kMostThreads; ++seen) {
        PyThreadState* following = nullptr;
        if (address != known_ || link == &PyThreadState::next) sample(address, weight);
        memory_.read(&(address->*link), following);
        address = following;
      }
    }
  }

  const Frame* waiting_frame_of(int64_t id) {
    std::lock_guard lock(threads_lock);
    for (const Thread* thread : threads) {
      if (thread->id == id && !thread->exited) return thread->waiting_frame;
    }
    return nullptr;
  }

  void sample(const PyThreadState* python_thread, Ticks weight) {
    unsigned long id;
    memory_.refresh();
    if (!memory_.read(&python_thread->native_thread_id, id) || int64_t(id) == ignored_thread) return;
    // The flag before the frames: a sample that began in Python counts as Python.
    const Frame* waiting = waiting_frame_of(id);
    const Ticks at = ticks();
    const Frame* frame = top_frame(memory_, python_thread);
    if (!frame || frame == waiting || !walk(memory_, frame, kMostFrames, positions_)) return;
    if (const PyCodeObject* cut = import_code) {
      const auto import = std::find_if(positions_.rbegin(), positions_.rend(),
                                       [cut](const Position& at) { return at.code == cut; });
      if (import != positions_.rend()) positions_.erase(positions_.begin(), import.base());
    }
    const auto stack = stacks_.resolve(memory_, positions_);
    if (stack && stack->id != kNone) events.append({at, weight, int32_t(id), stack->id});
  }

  const PyThreadState* const known_;
  ForeignMemory memory_;
  StackCache stacks_;
  std::vector<Position> positions_;
  std::mutex state_lock_;
  std::condition_variable changed_;
  State state_ = kPaused;
  Ticks previous_tick_ = 0;
  std::thread thread_;
};

inline Sampler* sampler = nullptr;

}  // namespace torchblame
