// An operator's inputs as JSON text, so that no tensor is kept.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <charconv>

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

inline void append_number(std::string& json, int64_t number) {
  char digits[20];
  json.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr);
}

inline void append_shape(std::string& json, const c10::IValue& input) {
  c10::IntArrayRef sizes;
  if (input.isTensor()) {
    // The stored sizes: asking a tensor subclass would run Python, and nested tensors throw.
    const at::Tensor& tensor = input.toTensor();
    if (tensor.defined() && !tensor.is_nested() &&
        !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
      sizes = tensor.unsafeGetTensorImpl()->sizes_default();
    }
  }
  append_list(json, sizes, [&](int64_t size) { append_number(json, size); });
}

// As Python spells it, after `torch.`.
inline std::string dtype_name(c10::ScalarType type) {
  constexpr std::pair<c10::ScalarType, const char*> kSized[] = {
      {c10::kFloat, "float32"}, {c10::kLong, "int64"}, {c10::kHalf, "float16"},
      {c10::kDouble, "float64"}, {c10::kInt, "int32"}, {c10::kByte, "uint8"},
      {c10::kChar, "int8"}, {c10::kShort, "int16"}, {c10::kComplexHalf, "complex32"},
      {c10::kComplexFloat, "complex64"}, {c10::kComplexDouble, "complex128"}};
  for (const auto& [known, name] : kSized) {
    if (known == type) return name;
  }
  std::string name = c10::toString(type);
  for (char& letter : name) letter = letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
  return name;
}

inline void append_dtype(std::string& json, const c10::IValue& input) {
  json += '"';
  if (input.isTensor() && input.toTensor().defined() && input.toTensor().dtype().isScalarType()) {
    json += dtype_name(input.toTensor().scalar_type());
  }
  json += '"';
}

// Floats are left out: a learning rate that changes every step would make every row new.
inline void append_value(std::string& json, const c10::IValue& value) {
  constexpr size_t kLongestList = 16;
  if (value.isInt()) {
    append_number(json, value.toInt());
  } else if (value.isBool()) {
    json += value.toBool() ? "true" : "false";
  } else if (value.isList() && !value.isTensorList() && value.toListRef().size() <= kLongestList) {
    append_list(json, value.toListRef(), [&](const auto& item) { append_value(json, item); });
  } else {
    json += "null";
  }
}

inline Inputs describe_inputs(const void* record) {
  const auto& call = *static_cast<const at::RecordFunction*>(record);
  std::string json;
  json.reserve(256);
  const auto id_of = [&](auto append) {
    json.clear();
    append_list(json, call.inputs(), [&](const c10::IValue& input) { append(json, input); });
    return core.name_id(text_of(json));
  };
  return {id_of(append_shape), id_of(append_value), id_of(append_dtype)};
}

}  // namespace torchblame
