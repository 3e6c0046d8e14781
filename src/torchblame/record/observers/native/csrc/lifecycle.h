// Opening, starting, stopping and closing a recording, and surviving a fork. All with the GIL.
#pragma once

#include "drain.h"
#include "module_calls.h"

namespace torchblame {

inline void start_observing() {
  if (observing.exchange(true)) return;
  smallest_followed = 0;
  {
    std::lock_guard lock(ledger_lock);
    ledger.catch_up();
  }
  add_callback();
  watch_module_calls(options.stacks);
  if (sampler) sampler->resume();
}

inline void stop_observing() {
  if (!observing.exchange(false)) return;
  smallest_followed = kLargeBlockBytes;
  if (sampler) sampler->pause();
  watch_module_calls(false);
  remove_callback();
  stop_nvtx();
}

inline void close_recording() {
  stop_observing();
  FollowingAllocator::uninstall();
  watch_code_deaths(false);
  std::lock_guard lock(drain_lock);
  delete std::exchange(sampler, nullptr);
  std::lock_guard clearing(ledger_lock);
  ledger.clear();
}

inline void open_recording(const Options& chosen, bool sample_through_pipe) {
  close_recording();
  timeline.anchor();
  Drained().fill();  // what an earlier recording's last operators left behind
  {
    std::lock_guard lock(catalog_lock);
    catalog = {};
  }
  options = chosen;
  ++generation;
  ++address_epoch;
  events_lost = false;
  watch_code_deaths(true);
  if (options.stacks) {
    // The list's oldest entry is the main thread, which lives as long as the interpreter.
    PyThreadState* oldest = PyThreadState_Get();
    while (PyThreadState* older = PyThreadState_Next(oldest)) oldest = older;
    std::lock_guard lock(drain_lock);
    sampler = new Sampler(oldest, sample_through_pipe);
  }
}

inline void lock_everything() {
  for (auto* lock : {&drain_lock, &threads_lock, &catalog_lock}) lock->lock();
  for (auto* lock : {&ledger_lock, &chunk_pool.lock}) lock->lock();
}

inline void unlock_everything() {
  for (auto* lock : {&drain_lock, &threads_lock, &catalog_lock}) lock->unlock();
  for (auto* lock : {&ledger_lock, &chunk_pool.lock}) lock->unlock();
}

// The child has none of the other threads, whose buffers may be half written: they are leaked.
inline void forget_parent() {
  sampler = nullptr;
  threads.clear();
  own_thread = nullptr;
  chunk_pool.in_use = 0;
  ++generation;
  unlock_everything();
}

inline void survive_forks() { pthread_atfork(lock_everything, unlock_everything, forget_parent); }

}  // namespace torchblame
