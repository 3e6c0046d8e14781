// The start and the end of every operator, backward node and `record_function` range.
#pragma once

#include "threads.h"

namespace torchblame {

inline int32_t name_id(Text text) {
  return this_thread().names->by_content({text.data, text.size}).id;
}

inline void open_op(const OpStart& start) {
  Thread& thread = this_thread();
  const Name& name = thread.names->find(start.name);
  const OpKind kind = start.kind == kOperator && name.is_backward_task ? kBackwardTask : start.kind;
  const Frame* frame = own_top_frame();
  const bool nested = thread.op_running_under(frame);
  ++thread.ops_opened;
  OpenOp& op = thread.open.emplace_back();
  const OpenOp* parent = nested ? &op - 1 : nullptr;
  OpEvent& event = op.event;
  event = {0, 0, kNone, name.id, kNone, 0, kNone, kNone, kNone, kNone, kind};
  op.call = start.call;
  op.frame = frame;
  op.has_script_lines = kind == kScriptFunction && !name.runs_gradient_formulas &&
                        !(parent && parent->event.kind == kind && !parent->has_script_lines);
  if (parent) {
    op.instruction = parent->instruction;
    op.python_stack = parent->python_stack;
    op.skipped = parent->skipped;
    const bool in_script = parent->has_script_lines && kind == kOperator;
    event.stack = in_script && options.stacks && !op.skipped
                      ? bridge.script_stack(op.python_stack.id)
                      : parent->event.stack;
  } else {
    OwnMemory memory;
    op.instruction = frame ? read_instruction(memory, frame) : nullptr;
    op.python_stack = thread.stack_under(frame);
    // An OpenMP helper's operators are part of one that another thread is already timing.
    op.skipped = op.python_stack.in_compiler || (!frame && bridge.in_parallel_region());
    event.stack = op.python_stack.id;
  }

  op.counts_nodes = event.kind == kScriptFunction ||
                    (event.kind == kOperator && !(parent && parent->event.kind == kOperator));
  if (op.counts_nodes) {
    event.seq = static_cast<int64_t>(bridge.next_sequence_number());
    event.seq_thread = start.seq_thread;
  } else if (event.kind == kBackwardNode && start.node_seq >= 0) {
    event.seq = start.node_seq;
    event.seq_thread = start.seq_thread;
  }
  if (start.has_inputs && kind == kOperator && !op.skipped) {
    const Inputs inputs = bridge.describe_inputs(start.call);
    event.shapes = inputs.shapes;
    event.values = inputs.values;
    event.dtypes = inputs.dtypes;
  }
  thread.waiting_frame.store(frame, std::memory_order_relaxed);
  event.start = ticks();
  op.whole = true;
}

inline void close_op(const void* call) {
  const Ticks end = ticks();
  Thread& thread = this_thread();
  // Nearly always the last one; a range driven from Python may close out of order.
  auto op = thread.open.end();
  do {
    if (op == thread.open.begin()) return;
  } while ((--op)->call != call);

  if (op->whole && !op->skipped) {
    // Completed in the log: copying fields that were just written would stall the processor.
    thread.ops.append(op->event, [&](OpEvent& event) {
      event.end = end;
      if (!op->counts_nodes) return;
      event.seq_count = static_cast<int32_t>(bridge.next_sequence_number() - event.seq);
      if (event.seq_count == 0) event.seq = event.seq_thread = kNone;
    });
  }
  if (op + 1 == thread.open.end()) {
    thread.open.pop_back();
  } else {
    thread.open.erase(op);
  }
  thread.waiting_frame.store(thread.open.empty() ? nullptr : thread.open.back().frame,
                             std::memory_order_relaxed);
}

struct Range {
  RangeEvent event{};
  uint64_t born_in = generation;
  bool closed = false;

  void close(Thread& thread) {
    if (std::exchange(closed, true) || born_in != generation) return;
    event.end = ticks();
    thread.ranges.append(event);
  }
};

inline Range* open_range(const char* text) {
  Thread& thread = this_thread();
  const Stack stack = thread.stack_under(own_top_frame());
  if (stack.in_compiler) return nullptr;
  const Name& name = thread.names->find(text);
  auto range = std::make_unique<Range>();
  if (name.text.starts_with("Optimizer.step#")) thread.optimizer_ranges.push_back(range.get());
  range->event = {ticks(), 0, thread.id, name.id, stack.id, kAnnotation};
  return range.release();
}

inline void close_range(Range* opened) {
  const std::unique_ptr<Range> range(opened);
  Thread& thread = this_thread();
  std::erase(thread.optimizer_ranges, opened);
  range->close(thread);
}

// A step ends in the optimizer's hook, which runs inside this range.
inline void close_optimizer_ranges() {
  Thread& thread = this_thread();
  for (Range* range : thread.optimizer_ranges) range->close(thread);
}

}  // namespace torchblame
