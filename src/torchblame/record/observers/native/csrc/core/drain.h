// Turns the buffered events into columns, in the order of store/schema.
#pragma once

#include "columns.h"
#include "ledger.h"
#include "sampler.h"

namespace torchblame {

inline Timeline& timeline = *new Timeline;
inline std::mutex drain_lock;  // taken before all others; guards `timeline` and `sampler`

struct Drained {
  using i8 = int8_t;
  using i32 = int32_t;
  using i64 = int64_t;

  Columns<i32, std::string> names;
  Columns<i32, std::string, std::string, i32, i8> frames;
  Columns<i32, i32, i32, i32> stacks;
  Columns<i64, i32, i8, i64, i64, i32, i64, i32, i32, i32, i32, i32> ops;
  Columns<i64, i64, i32> module_calls;
  Columns<i64, i64, i64, i32> samples;
  Columns<i64, i8, i32, i64, i64, i32, i64> spans;
  Columns<i64, i64, i32, i64, i64, i32, i64, i64> allocs;
  Columns<i64, i32, i64, i32, std::string> ooms;

  // Needs no GIL. The catalog comes last, so it has every id that the events use.
  void fill() {
    std::lock_guard lock(drain_lock);
    timeline.anchor();
    take_threads();
    take_samples();
    take_memory();
    take_catalog();
  }

  PyObject* to_python() {
    return Py_BuildValue("{sNsNsNsNsNsNsNsNsN}", "names", names.to_python(), "frames",
                         frames.to_python(), "stacks", stacks.to_python(), "ops", ops.to_python(),
                         "module_calls", module_calls.to_python(), "samples", samples.to_python(),
                         "spans", spans.to_python(), "allocs", allocs.to_python(), "ooms",
                         ooms.to_python());
  }

 private:
  static std::pair<i64, i64> start_and_length(Ticks from, Ticks to) {
    const i64 start = timeline.to_ns(from);
    return {start, std::max<i64>(timeline.to_ns(to) - start, 0)};
  }

  void take_threads() {
    std::unique_lock lock(threads_lock);
    const std::vector<Thread*> known = threads;
    lock.unlock();
    size_t waiting = 0;
    for (const Thread* thread : known) waiting += thread->ops.waiting();
    ops.expect(waiting);
    for (Thread* thread : known) {
      const bool exited = thread->exited;
      thread->ops.drain([&](const OpEvent& op) {
        const auto [start, length] = start_and_length(op.start, op.end);
        ops.add(thread->id, op.name, op.kind, start, length, op.stack, op.seq, op.seq_count,
                op.seq_thread, op.shapes, op.values, op.dtypes);
      });
      thread->ranges.drain([&](const RangeEvent& range) {
        const auto [start, length] = start_and_length(range.start, range.end);
        spans.add(range.thread, range.kind, range.name, start, length, range.stack, kNone);
      });
      thread->module_calls.drain([&](const ModuleCallEvent& call) {
        module_calls.add(thread->id, timeline.to_ns(call.at), call.stack);
      });
      if (exited) {
        std::lock_guard removing(threads_lock);
        std::erase(threads, thread);
        delete thread;
      }
    }
  }

  void take_samples() {
    if (!sampler) return;
    sampler->events.drain([&](const SampleEvent& sample) {
      const auto [previous, weight] = start_and_length(sample.at - sample.weight, sample.at);
      samples.add(sample.thread, previous + weight, weight, sample.stack);
    });
  }

  void take_memory() {
    const i32 cpu = [] {
      std::lock_guard lock(catalog.lock);
      return catalog.names.id("cpu");
    }();
    allocs.expect(ledger.events.waiting() + device_allocs.waiting());
    ledger.events.drain([&](const AllocEvent& event) {
      allocs.add(event.thread, timeline.to_ns(event.at), cpu, reinterpret_cast<i64>(event.address),
                 event.bytes, event.stack, kNone, kNone);
    });
    device_allocs.drain([&](const DeviceAllocEvent& event) {
      const AllocEvent& block = event.block;
      allocs.add(block.thread, timeline.to_ns(block.at), event.device,
                 reinterpret_cast<i64>(block.address), block.bytes, block.stack, event.total_bytes,
                 event.reserved_bytes);
    });
    std::lock_guard lock(ledger_lock);
    for (const AllocEvent& failure : std::exchange(ledger.failures, {})) {
      ooms.add(timeline.to_ns(failure.at), cpu, failure.bytes, failure.stack,
               "the CPU allocator could not allocate " + std::to_string(failure.bytes) + " bytes");
    }
  }

  void take_catalog() {
    std::lock_guard lock(catalog.lock);
    catalog.names.drain([&](i32 id, const std::string& text) { names.add(id, text); });
    catalog.frames.drain([&](i32 id, const auto& row) {
      const auto [file, function, line, kind] = row;
      frames.add(id, catalog.frame_texts[file], catalog.frame_texts[function], line, kind);
    });
    catalog.stacks.drain([&](i32 id, const auto& row) {
      const auto [parent, frame, module] = row;
      stacks.add(id, parent, frame, module);
    });
  }
};

}  // namespace torchblame
