// An operator's inputs as JSON text, so that no tensor is kept.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include "core_calls.h"

namespace torchblame {

template <class Items, class Append>
void append_list(std::string& json, const Items& items, Append append) {
  json += '[';
  for (const auto& item : items) {
    if (json.back() != '[') json += ',';
    append(item);
  }
  json += ']';
}

inline std::string input_shapes(c10::ArrayRef<const c10::IValue> inputs) {
  std::string json;
  append_list(json, inputs, [&](const c10::IValue& input) {
    c10::IntArrayRef sizes;
    if (input.isTensor()) {
      // The stored sizes: asking a tensor subclass would run Python, and nested tensors throw.
      const at::Tensor& tensor = input.toTensor();
      if (tensor.defined() && !tensor.is_nested() &&
          !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
        sizes = tensor.unsafeGetTensorImpl()->sizes_default();
      }
    }
    append_list(json, sizes, [&](int64_t size) { json += std::to_string(size); });
  });
  return json;
}

// Floats are left out: a learning rate that changes every step would make every row new.
inline void append_value(std::string& json, const c10::IValue& value) {
  constexpr size_t kLongestList = 16;
  if (value.isInt()) {
    json += std::to_string(value.toInt());
  } else if (value.isBool()) {
    json += value.toBool() ? "true" : "false";
  } else if (value.isList() && !value.isTensorList() && value.toListRef().size() <= kLongestList) {
    append_list(json, value.toListRef(), [&](const auto& item) { append_value(json, item); });
  } else {
    json += "null";
  }
}

inline std::string input_values(c10::ArrayRef<const c10::IValue> inputs) {
  std::string json;
  append_list(json, inputs, [&](const c10::IValue& input) { append_value(json, input); });
  return json;
}

inline Inputs describe_inputs(const void* record) {
  const auto& call = *static_cast<const at::RecordFunction*>(record);
  if (!call.needsInputs()) return {};
  return {core.name_id(text_of(input_shapes(call.inputs()))),
          core.name_id(text_of(input_values(call.inputs())))};
}

}  // namespace torchblame
