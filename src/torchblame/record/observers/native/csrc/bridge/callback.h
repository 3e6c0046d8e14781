// The callback that torch runs around every operator, backward node and `record_function` range.
#pragma once

#include <ATen/record_function.h>

#include <utility>

#include "core_calls.h"

namespace torchblame {

// A range carries its own state, since a collective's ends on another thread.
struct RangeContext : at::ObserverContext {
  Range* range = nullptr;

  void close() {
    if (range) core.close_range(std::exchange(range, nullptr));
  }
  ~RangeContext() override { close(); }
};

inline OpStart describe_start(const at::RecordFunction& call) {
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    return {&call, call.name(), call.seqNr(), int32_t(call.forwardThreadId()), kBackwardNode};
  }
  const bool in_script = call.scope() == at::RecordScope::TORCHSCRIPT_FUNCTION;
  return {&call, call.name(), kNone, int32_t(call.threadId()),
          in_script ? kScriptFunction : kOperator, call.needsInputs()};
}

[[gnu::noinline]] inline std::unique_ptr<RangeContext> start_range(const at::RecordFunction& call) {
  std::unique_ptr<RangeContext> context;
  quietly([&] {
    context = std::make_unique<RangeContext>();
    context->range = core.open_range(call.name());
  });
  return context;
}

inline std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
  if (call.scope() == at::RecordScope::USER_SCOPE) return start_range(call);
  core.open_op(describe_start(call));
  return nullptr;
}

inline void on_end(const at::RecordFunction& call, at::ObserverContext* context) {
  if (context) {
    static_cast<RangeContext*>(context)->close();
  } else if (call.scope() != at::RecordScope::USER_SCOPE) {
    core.close_op(&call);
  }
}

inline at::CallbackHandle callback_handle = 0;

// One callback for all scopes: autograd copies the list of callbacks for each node that it runs.
inline void watch_operators(bool with_inputs) {
  using at::RecordScope;
  at::RecordFunctionCallback callback(on_start, on_end);
  callback.needsInputs(with_inputs)
      .scopes({RecordScope::FUNCTION, RecordScope::BACKWARD_FUNCTION,
               RecordScope::TORCHSCRIPT_FUNCTION, RecordScope::USER_SCOPE});
  callback_handle = at::addGlobalCallback(callback);
}

inline void unwatch_operators() { at::removeCallback(callback_handle); }

}  // namespace torchblame
