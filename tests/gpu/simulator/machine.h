// The simulated devices: streams with a virtual clock. Kernels take time and compute nothing.
#pragma once

#include <cupti.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace simgpu {

using Ns = int64_t;
constexpr Ns kUnknown = INT64_MAX;
constexpr size_t kCopiedBytes = 1 << 16;  // larger copies take their time and move nothing

inline Ns now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec t;
  clock_gettime(clock, &t);
  return t.tv_sec * 1'000'000'000L + t.tv_nsec;
}

inline long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

// When something runs. That is known as it is queued, unless it is behind a collective.
struct Span {
  Ns start = kUnknown, end = kUnknown;
};
using SharedSpan = std::shared_ptr<Span>;

// Given when the stream gets to some work, says when it can begin, or kUnknown for now.
using Gate = std::function<Ns(Ns)>;

struct Work {
  CUpti_ActivityKind kind;
  const char* name;
  Ns duration;
  size_t bytes = 0;
  CUpti_ActivityMemcpyKind copy = CUPTI_ACTIVITY_MEMCPY_KIND_UNKNOWN;
  Gate gate = nullptr;
};

struct Task {
  Ns earliest, duration;
  Gate gate;
  SharedSpan span;
};

struct Graph {
  std::vector<Work> work;
  unsigned long long id;
  bool forbids_other_calls;  // a capture in the global mode
  bool spoiled = false;
};

struct Stream {
  int device;
  uint32_t id;
  Ns free_at = 0;  // before the tasks that are held up
  std::deque<Task> held_up{};
  SharedSpan last = std::make_shared<Span>(0, 0);
  Graph* capture = nullptr;
};

struct Event {
  uint32_t id;
  int device = 0;
  SharedSpan at = std::make_shared<Span>(0, 0);
  Graph* capture = nullptr;
};

struct Device {
  bool has_context = false;
  size_t used = 0;
  Ns busy = 0;
  std::deque<SharedSpan> pending;
  std::vector<Stream*> streams;  // the default one first
};

struct Machine {
  std::recursive_mutex lock;
  std::vector<Device> devices{static_cast<size_t>(setting("SIMGPU_DEVICES", 2))};
  size_t capacity = setting("SIMGPU_MIB", 16384) << 20;
  std::set<Stream*> held_up;
  std::set<Graph*> captures;
  std::atomic<uint32_t> next_id{8}, next_correlation{1};
  std::atomic<int> synchronisations{0};

  Machine() {
    for (size_t i = 0; i < devices.size(); ++i) devices[i].streams = {new Stream{int(i), 7}};
  }
};

// Never destroyed: torch calls in from its own static destructors.
inline Machine& machine() {
  static Machine* one = new Machine;
  return *one;
}

inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;

inline cudaError_t fail(cudaError_t error) { return last_error = error; }

inline void sleep_until(Ns when) {
  const timespec t{when / 1'000'000'000L, when % 1'000'000'000L};
  while (now() < when) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, nullptr);
}

// As on real hardware, using a device creates its context, and that is slow.
inline Device& use_device(int index = current_device) {
  if (!std::exchange(machine().devices[index].has_context, true)) sleep_until(now() + 30'000'000);
  return machine().devices[index];
}

inline Stream& stream_of(cudaStream_t handle) {
  return uintptr_t(handle) > 2 ? *reinterpret_cast<Stream*>(handle) : *use_device().streams[0];
}

// One call of the runtime, which the tracer sees from start to end.
struct Call {
  explicit Call(CUpti_runtime_api_trace_cbid id) : id(id) {}
  ~Call();
  const CUpti_runtime_api_trace_cbid id;
  const uint32_t correlation = machine().next_correlation++;
  const Ns start = now();
};

// queue.cpp
void enqueue(const Call& call, cudaStream_t stream, const Work& work);
SharedSpan add_task(Stream& stream, Ns earliest, Ns duration, Gate gate);
void release_held_up();
bool has_ended(const SharedSpan& span);
void wait_for(SharedSpan span);
void pause_briefly();

// tracer.cpp
void trace_work(const Call& call, const Stream& stream, const Work& work, SharedSpan span);
void trace_event(const Call& call, const Stream& stream, const Event& event);
void trace_wait(const Call& call, CUpti_ActivitySynchronizationType type, int device,
                uint32_t stream, uint32_t event);

}  // namespace simgpu

#define CALL(name) const simgpu::Call call(CUPTI_RUNTIME_TRACE_CBID_##name)
#define LOCKED const std::lock_guard guard(simgpu::machine().lock)
// Defines a function that does nothing and returns success, whatever its arguments.
#define SUCCEED(name)              \
  int succeed_##name() asm(#name); \
  int succeed_##name() { return 0; }
