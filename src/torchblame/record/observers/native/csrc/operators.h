// The callbacks that torch runs around every operator, backward node and `record_function` range.
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include "script.h"
#include "shapes.h"
#include "threads.h"

namespace at {
TORCH_API bool in_parallel_region();
}

namespace torchblame {

inline OpKind kind_of(const at::RecordFunction& function, const Name& name) {
  if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) return kBackwardNode;
  if (function.scope() == at::RecordScope::TORCHSCRIPT_FUNCTION) return kScriptFunction;
  return name.is_backward_task ? kBackwardTask : kOperator;
}

inline void open_op(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  const Name& name = thread.names->find(function.name());
  const Frame* frame = own_top_frame();
  const bool nested = thread.op_running_under(frame);
  OpenOp& op = thread.open.emplace_back();
  const OpenOp* parent = nested ? &op - 1 : nullptr;
  OpEvent& event = op.event;
  event = {0, 0, kNone, name.id, kNone, 0, kNone, kNone, kNone, kind_of(function, name)};
  op.owner = &function;
  op.frame = frame;
  if (parent) {
    op.instruction = parent->instruction;
    op.python_stack = parent->python_stack;
    op.skipped = parent->skipped;
    const bool in_script = parent->event.kind == kScriptFunction && event.kind == kOperator;
    event.stack = in_script && options.stacks && !op.skipped
                      ? script_stack(thread, op.python_stack.id)
                      : parent->event.stack;
  } else {
    OwnMemory memory;
    op.instruction = frame ? read_instruction(memory, frame) : nullptr;
    op.python_stack = thread.stack_under(frame);
    // An OpenMP helper's operators are part of one that another thread is already timing.
    op.skipped = op.python_stack.in_compiler || (!frame && at::in_parallel_region());
    event.stack = op.python_stack.id;
  }

  op.counts_nodes = event.kind == kScriptFunction ||
                    (event.kind == kOperator && !(parent && parent->event.kind == kOperator));
  if (op.counts_nodes) {
    event.seq = static_cast<int64_t>(at::sequence_number::peek());
    event.seq_thread = static_cast<int32_t>(function.threadId());
  } else if (event.kind == kBackwardNode && function.seqNr() >= 0) {
    event.seq = function.seqNr();
    event.seq_thread = static_cast<int32_t>(function.forwardThreadId());
  }
  if (options.shapes && event.kind == kOperator && !op.skipped && function.needsInputs()) {
    event.shapes = thread.names->by_content(input_shapes(function.inputs())).id;
    event.values = thread.names->by_content(input_values(function.inputs())).id;
  }
  thread.waiting_frame.store(frame, std::memory_order_relaxed);
  event.start = ticks();
  op.whole = true;
}

inline void close_op(const at::RecordFunction& function) {
  const Ticks end = ticks();
  Thread& thread = this_thread();
  // Nearly always the last one; a range driven from Python may close out of order.
  auto op = thread.open.end();
  do {
    if (op == thread.open.begin()) return;
  } while ((--op)->owner != &function);

  if (op->whole && !op->skipped) {
    OpEvent& event = op->event;
    event.end = end;
    if (op->counts_nodes) {
      event.seq_count = static_cast<int32_t>(at::sequence_number::peek() - event.seq);
      if (event.seq_count == 0) event.seq = event.seq_thread = kNone;
    }
    thread.ops.append(event);
  }
  thread.open.erase(op);
  thread.waiting_frame.store(thread.open.empty() ? nullptr : thread.open.back().frame,
                             std::memory_order_relaxed);
}

// A range carries its own state, since a collective's ends on another thread.
struct Range : at::ObserverContext {
  RangeEvent event{};
  uint64_t born_in = generation;
  bool closed = false;

  void close(Thread& thread) {
    if (std::exchange(closed, true) || born_in != generation) return;
    event.end = ticks();
    thread.ranges.append(event);
  }
};

inline std::unique_ptr<Range> open_range(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  const Stack stack = thread.stack_under(own_top_frame());
  if (stack.in_compiler) return nullptr;
  const Name& name = thread.names->find(function.name());
  auto range = std::make_unique<Range>();
  if (name.text.starts_with("Optimizer.step#")) thread.optimizer_ranges.push_back(range.get());
  range->event = {ticks(), 0, thread.id, name.id, stack.id, kAnnotation};
  return range;
}

inline void close_range(Range& range) {
  Thread& thread = this_thread();
  std::erase(thread.optimizer_ranges, &range);
  range.close(thread);
}

// A step ends in the optimizer's hook, which runs inside this range.
inline void close_optimizer_ranges() {
  Thread& thread = this_thread();
  for (Range* range : thread.optimizer_ranges) range->close(thread);
}

// torch would log an exception from a callback, once for each operator.
template <class Work>
void quietly(Work work) noexcept {
  try {
    work();
  } catch (const std::exception&) {
    events_lost = true;
  }
}

inline at::CallbackHandle callback_handle = 0;

// One callback for all scopes: autograd copies the list of callbacks for each node that it runs.
inline void add_callback() {
  using at::RecordScope;
  at::RecordFunctionCallback callback(
      [](const at::RecordFunction& function) {
        std::unique_ptr<at::ObserverContext> range;
        quietly([&] {
          if (function.scope() == RecordScope::USER_SCOPE) {
            range = open_range(function);
          } else {
            open_op(function);
          }
        });
        return range;
      },
      [](const at::RecordFunction& function, at::ObserverContext* range) {
        quietly([&] {
          if (range) {
            close_range(*static_cast<Range*>(range));
          } else if (function.scope() != RecordScope::USER_SCOPE) {
            close_op(function);
          }
        });
      });
  callback.needsInputs(options.shapes)
      .scopes({RecordScope::FUNCTION, RecordScope::BACKWARD_FUNCTION,
               RecordScope::TORCHSCRIPT_FUNCTION, RecordScope::USER_SCOPE});
  callback_handle = at::addGlobalCallback(callback);
}

inline void remove_callback() { at::removeCallback(callback_handle); }

}  // namespace torchblame
