// Opening, starting, stopping and closing a recording, and surviving a fork. All with the GIL.
#pragma once

#include "drain.h"
#include "heap_probe.h"
#include "module_calls.h"
#include "pulse.h"

namespace torchblame {

inline bool recording_is_open = false;
inline destructor python_code_dealloc = nullptr;

inline void forget_code(PyObject* code) {
  catalog.forget_code(code);
  heap_code_died(code);
  if (pulse) pulse->stack_names.forget_code(code);
  python_code_dealloc(code);
}

// For as long as any catalog is in use. One way for all versions: 3.11 has no PyCode_AddWatcher.
inline void watch_code_deaths() {
  const bool wanted = recording_is_open || pulse;
  if (wanted && !python_code_dealloc) {
    python_code_dealloc = std::exchange(PyCode_Type.tp_dealloc, forget_code);
  } else if (!wanted && PyCode_Type.tp_dealloc == forget_code) {
    PyCode_Type.tp_dealloc = std::exchange(python_code_dealloc, nullptr);
  }
}

inline void stop_pulse() {
  Pulse* stopped = std::exchange(pulse, nullptr);
  if (stopped) {
    Py_BEGIN_ALLOW_THREADS;  // its last heartbeat may be waiting for a slow disk
    delete stopped;
    Py_END_ALLOW_THREADS;
  }
  watch_code_deaths();
}

inline void start_observing() {
  if (observing.exchange(true)) return;
  smallest_followed_bytes = 0;
  {
    std::lock_guard lock(ledger_lock);
    ledger.catch_up();
  }
  bridge.watch_operators(with_inputs);
  watch_module_calls(options.stacks);
  if (sampler) sampler->resume();
}

// torch boxes an operator's inputs only for a callback that was added with a wish for them.
template <bool wanted>
void want_inputs() {
  if (std::exchange(with_inputs, wanted) == wanted || !observing) return;
  bridge.unwatch_operators();
  bridge.watch_operators(wanted);
}

inline void stop_observing() {
  if (!observing.exchange(false)) return;
  smallest_followed_bytes = kLargeBlockBytes;
  if (sampler) sampler->pause();
  watch_module_calls(false);
  bridge.unwatch_operators();
  bridge.stop_nvtx();
}

inline void close_recording() {
  stop_observing();
  bridge.unfollow_cpu_memory();
  recording_is_open = false;
  import_code = nullptr;
  watch_code_deaths();
  std::lock_guard lock(drain_lock);
  delete std::exchange(sampler, nullptr);
  std::lock_guard clearing(ledger_lock);
  ledger.clear();
}

inline void open_recording(const Options& chosen, bool sample_through_pipe) {
  close_recording();
  timeline.anchor();
  Drained().fill();  // what an earlier recording's last operators left behind
  catalog.clear();
  options = chosen;
  ++generation;
  ++address_epoch;
  events_lost = false;
  recording_is_open = true;
  watch_code_deaths();
  if (options.stacks) {
    std::lock_guard lock(drain_lock);
    sampler = new Sampler(sample_through_pipe);
  }
}

inline void lock_everything() {
  for (auto* lock : {&drain_lock, &threads_lock, &catalog.lock}) lock->lock();
  for (auto* lock : {&ledger_lock, &chunk_pool.lock}) lock->lock();
}

inline void unlock_everything() {
  for (auto* lock : {&drain_lock, &threads_lock, &catalog.lock}) lock->unlock();
  for (auto* lock : {&ledger_lock, &chunk_pool.lock}) lock->unlock();
}

// The child has none of the other threads, whose buffers may be half written: they are leaked.
inline void forget_parent() {
  sampler = nullptr;
  pulse = nullptr;
  ignored_thread = kNone;
  threads.clear();
  own_thread = nullptr;
  chunk_pool.in_use = 0;
  ++generation;
  unlock_everything();
}

inline void survive_forks() { pthread_atfork(lock_everything, unlock_everything, forget_parent); }

}  // namespace torchblame
