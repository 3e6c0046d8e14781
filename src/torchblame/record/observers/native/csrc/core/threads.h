// Each thread's events and open operators.
#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>

#include "caches.h"
#include "clock.h"

namespace torchblame {

inline Bridge bridge{};  // empty until it is connected

struct OpEvent {
  Ticks start, end;
  int64_t seq;
  int32_t name, stack, seq_count, seq_thread, shapes, values, dtypes;
  OpKind kind;
};

enum SpanKind : int8_t { kAnnotation = 1, kCollection = 4 };

struct RangeEvent {
  Ticks start, end;
  int64_t thread;  // the one that opened it; another may close it
  int32_t name, stack;
  SpanKind kind;
};

struct ModuleCallEvent {
  Ticks at;
  int32_t stack;
};

struct OpenOp {
  OpEvent event;
  const void* call;
  const Frame* frame;
  const void* instruction;
  Stack python_stack;
  bool counts_nodes;
  bool has_script_lines;  // the operators that it calls have
  bool skipped;
  bool whole = false;  // no exception cut its start short

  OpenOp() {}  // leaves the rest unset, which `= default` would zero
};

struct Options {
  bool stacks = true;
};

inline Options options;
inline std::atomic<bool> observing{false};
inline bool with_inputs = false;  // under the GIL
// Raised for each recording, whose ids start afresh.
inline std::atomic<uint64_t> generation{0};

struct Thread {
  const int64_t id = syscall(SYS_gettid);
  const pthread_t handle = pthread_self();
  uint64_t born_in = generation;
  std::atomic<bool> exited{false};
  // The Python frame under the innermost open operator. While it is still the top frame, the
  // time is the operator's and the sampler passes the thread over.
  std::atomic<const Frame*> waiting_frame{nullptr};

  Log<OpEvent> ops;
  Log<RangeEvent> ranges;
  Log<ModuleCallEvent> module_calls;

  std::vector<OpenOp> open;
  uint64_t ops_opened = 0;
  std::vector<Range*> optimizer_ranges;
  std::unique_ptr<NameCache> names = std::make_unique<NameCache>();
  std::deque<std::string> script_keys;
  FlatMap<std::string_view, int32_t> script_stacks;

  Stack stack_under(const Frame* frame) {
    OwnMemory memory;
    if (!frame || !options.stacks) return {};
    walk(memory, frame, SIZE_MAX, positions_);
    return stacks_.resolve(memory, positions_).value_or(Stack{});
  }

  // Null unless an operator is open, and no Python has run since it began.
  const OpenOp* op_running_under(const Frame* frame) const {
    OwnMemory memory;
    if (open.empty() || open.back().frame != frame) return nullptr;
    return !frame || open.back().instruction == read_instruction(memory, frame) ? &open.back()
                                                                                : nullptr;
  }

  int32_t current_stack() {
    const Frame* frame = own_top_frame();
    const OpenOp* op = op_running_under(frame);
    return op ? op->event.stack : stack_under(frame).id;
  }

  void start_afresh() {
    born_in = generation;
    open.clear();
    optimizer_ranges.clear();
    script_stacks.clear();
    script_keys.clear();
    names = std::make_unique<NameCache>();
    waiting_frame = nullptr;
  }

 private:
  StackCache stacks_{catalog};
  std::vector<Position> positions_;
};

inline std::vector<Thread*>& threads = *new std::vector<Thread*>;
inline std::mutex threads_lock;  // taken before catalog.lock
inline thread_local Thread* own_thread = nullptr;

// The drain frees an exited thread, once it has taken its events.
inline const pthread_key_t thread_exit_key = [] {
  pthread_key_t key;
  pthread_key_create(&key, [](void*) {
    if (own_thread) std::exchange(own_thread, nullptr)->exited = true;
  });
  return key;
}();

[[gnu::noinline]] inline Thread& prepare_thread() {
  if (own_thread) {
    own_thread->start_afresh();
  } else {
    auto thread = std::make_unique<Thread>();
    std::lock_guard lock(threads_lock);
    threads.push_back(thread.get());
    own_thread = thread.release();
    pthread_setspecific(thread_exit_key, own_thread);
  }
  return *own_thread;
}

[[gnu::always_inline]] inline Thread& this_thread() {
  Thread* thread = own_thread;
  if (thread && thread->born_in == generation.load(std::memory_order_relaxed)) return *thread;
  return prepare_thread();
}

}  // namespace torchblame
