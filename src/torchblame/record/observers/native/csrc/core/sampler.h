// Finds where Python spends the time between operators.
//
// A sampler that waited for the GIL would wake mostly where an operator releases it. This one
// copies other threads' frames as they run, and drops the few samples that come out torn.
#pragma once

#include <chrono>
#include <random>

#include "background.h"
#include "threads.h"

namespace torchblame {

struct SampleEvent {
  Ticks at, weight;
  int32_t thread, stack;
};

class Sampler {
 public:
  Log<SampleEvent> events;

  // With the GIL. If it gets no thread, Python time is reported as unexplained.
  explicit Sampler(bool through_pipe) : memory_(through_pipe) {
    thread_.start([this] { run(); });
  }

  void resume() { set_running(true); }
  void pause() { set_running(false); }

 private:
  void set_running(bool running) {
    {
      std::lock_guard lock(thread_.lock);
      running_ = running;
      previous_tick_ = ticks();
    }
    thread_.changed.notify_one();
  }

  void run() {
    ask_for_prompt_wakeups();
    std::minstd_rand random(static_cast<uint32_t>(ticks()));
    // Jitter keeps the samples from locking on to a loop's period.
    std::uniform_int_distribution<int> microseconds(500, 1500);
    std::unique_lock lock(thread_.lock);
    while (!thread_.ended) {
      if (!running_) {
        thread_.changed.wait(lock);
        continue;
      }
      thread_.changed.wait_for(lock, std::chrono::microseconds(microseconds(random)));
      if (!running_ || thread_.ended) continue;
      const Ticks now = ticks();
      const Ticks weight = now - std::exchange(previous_tick_, now);
      lock.unlock();
      quietly([&] {
        for_each_thread(memory_, oldest_,
                        [&](const PyThreadState* state, int64_t id) { sample(state, id, weight); });
      });
      lock.lock();
    }
  }

  const Frame* waiting_frame_of(int64_t id) {
    std::lock_guard lock(threads_lock);
    for (const Thread* thread : threads) {
      if (thread->id == id && !thread->exited) return thread->waiting_frame;
    }
    return nullptr;
  }

  void sample(const PyThreadState* python_thread, int64_t id, Ticks weight) {
    // The flag before the frames: a sample that began in Python counts as Python.
    const Frame* waiting = waiting_frame_of(id);
    const Ticks at = ticks();
    const Frame* frame = top_frame(memory_, python_thread);
    if (!frame || frame == waiting || !walk(memory_, frame, kMostFrames, positions_)) return;
    fold_imports(positions_);
    const auto stack = stacks_.resolve(memory_, positions_);
    if (stack && stack->id != kNone) events.append({at, weight, int32_t(id), stack->id});
  }

  const PyThreadState* const oldest_ = oldest_thread_state();
  ForeignMemory memory_;
  StackCache stacks_{catalog};
  std::vector<Position> positions_;
  bool running_ = false;
  Ticks previous_tick_ = 0;
  BackgroundThread thread_;
};

inline Sampler* sampler = nullptr;

}  // namespace torchblame
