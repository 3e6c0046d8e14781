// Gives queued work its time, and holds up the host when it must wait.
#include "machine.h"

namespace simgpu {
namespace {

constexpr Ns kLaunchLatency = 4'000;
constexpr size_t kQueueDepth = 1024;  // a launch blocks while this many are pending

// Returns whether any task got its time.
bool advance(Stream& stream) {
  const size_t before = stream.held_up.size();
  while (!stream.held_up.empty()) {
    Task& task = stream.held_up.front();
    const Ns start = std::max(task.earliest, stream.free_at);
    const Ns open = task.gate ? task.gate(start) : start;
    if (open == kUnknown) break;
    *task.span = {start, stream.free_at = std::max(start, open) + task.duration};
    stream.held_up.pop_front();
  }
  return stream.held_up.size() < before;
}

}  // namespace

void release_held_up() {
  LOCKED;
  auto& streams = machine().held_up;
  while (std::ranges::count_if(streams, [](Stream* stream) { return advance(*stream); })) {
  }
  std::erase_if(streams, [](Stream* stream) { return stream->held_up.empty(); });
}

SharedSpan add_task(Stream& stream, Ns earliest, Ns duration, Gate gate) {
  LOCKED;
  stream.last = std::make_shared<Span>();
  stream.held_up.push_back({earliest, duration, std::move(gate), stream.last});
  machine().held_up.insert(&stream);
  release_held_up();
  return stream.last;
}

bool has_ended(const SharedSpan& span) {
  LOCKED;
  release_held_up();
  return span->end <= now();
}

void pause_briefly() { sleep_until(now() + 200'000); }

void wait_for(SharedSpan span) {
  const auto end = [&] {
    LOCKED;
    return span->end;
  };
  while (end() == kUnknown) pause_briefly();
  sleep_until(end());
}

void enqueue(const Call& call, cudaStream_t handle, const Work& work) {
  std::unique_lock guard(machine().lock);
  Stream& stream = stream_of(handle);
  if (stream.capture) return stream.capture->work.push_back(work);
  Device& device = use_device(stream.device);
  while (!device.pending.empty() && has_ended(device.pending.front())) device.pending.pop_front();
  if (device.pending.size() >= kQueueDepth) {
    const SharedSpan oldest = device.pending.front();
    guard.unlock();
    wait_for(oldest);
    guard.lock();
  }
  const SharedSpan span = add_task(stream, now() + kLaunchLatency, work.duration, work.gate);
  device.busy += work.duration;
  device.pending.push_back(span);
  trace_work(call, stream, work, span);
}

}  // namespace simgpu
