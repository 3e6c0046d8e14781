// Reads the frames and modules of the TorchScript that the calling thread is running.
#pragma once

#include <torch/csrc/jit/frontend/source_range.h>

#include <charconv>
#include <sstream>

#include "core_calls.h"

// Declared here because their header takes longer to compile than all the rest.
namespace torch::jit {
TORCH_API std::vector<StackEntry> currentCallstack();
TORCH_API std::vector<std::string> currentModuleHierarchy();
}  // namespace torch::jit

namespace torchblame {

struct ScriptFrame {
  std::string file, function;
  int line;
};

// The frames that run in one module or inlined function, outermost first.
using Level = std::vector<ScriptFrame>;

// A traced node's "source" is the Python stack at trace time, innermost first, one
// `file(line): function` a line. The frames outside the traced function are dropped.
inline std::vector<Level> traced_levels(const std::string& text) {
  std::vector<Level> levels(1);
  std::istringstream lines(text);
  for (std::string entry; std::getline(lines, entry);) {
    const size_t close = entry.rfind("): ");
    const size_t open = entry.rfind('(', close);
    if (close == std::string::npos || open == std::string::npos) return {};
    ScriptFrame frame{entry.substr(0, open), entry.substr(close + 3), 0};
    const char* digits_end = entry.data() + close;
    if (std::from_chars(entry.data() + open + 1, digits_end, frame.line).ptr != digits_end) return {};
    if (frame.file.ends_with("torch/jit/_trace.py")) break;
    if (!frame.file.ends_with("torch/nn/modules/module.py")) {
      levels.front().insert(levels.front().begin(), std::move(frame));
    } else if (!levels.front().empty()) {
      levels.emplace(levels.begin());
    }
  }
  if (levels.front().empty()) levels.erase(levels.begin());
  return levels;
}

// `entries` is innermost first. The result lines up with the module hierarchy, outermost first.
inline std::vector<Level> script_levels(const std::vector<torch::jit::StackEntry>& entries) {
  std::vector<Level> levels;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    levels.emplace_back();
    // After torch.jit.load, the range points into the archive's code, which maps to the original.
    const auto range = entry->range.findSourceRangeThatGenerated().value_or(entry->range);
    if (!range.source()) continue;
    const auto traced = traced_levels(range.source()->text_str().str());
    for (size_t i = 0; i < traced.size(); ++i) {  // they end at this level
      Level& level = levels[std::max(levels.size() + i, traced.size()) - traced.size()];
      level.insert(level.end(), traced[i].begin(), traced[i].end());
    }
    if (const auto place = range.file_line_col(); place && traced.empty()) {
      levels.back() = {{std::get<0>(*place), entry->filename, int(std::get<1>(*place))}};
    }
  }
  return levels;
}

inline int32_t script_stack(int32_t python_stack) {
  const auto entries = torch::jit::currentCallstack();
  const auto levels = torch::jit::currentModuleHierarchy();
  std::string key;
  key.reserve(512);
  const auto add_to_key = [&key](auto value) {
    key.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  add_to_key(python_stack);
  for (const auto& entry : entries) {
    const auto& source = entry.range.source();
    add_to_key(source.get());
    add_to_key(source ? source->starting_line_no() : 0);  // in case the address is reused
    add_to_key(entry.range.start());
    add_to_key(entry.range.end());
  }
  for (const auto& level : levels) key += level;
  if (int32_t known; core.find_script_stack(text_of(key), &known)) return known;

  const std::vector<Level> frames = script_levels(entries);
  std::vector<ScriptStep> steps;
  for (size_t i = 0; i < frames.size(); ++i) {
    if (i < levels.size()) steps.push_back({nullptr, levels[i].c_str(), 0});
    for (const ScriptFrame& frame : frames[i]) {
      steps.push_back({frame.file.c_str(), frame.function.c_str(), frame.line});
    }
  }
  return core.add_script_stack(text_of(key), python_stack, steps.data(), steps.size());
}

}  // namespace torchblame
