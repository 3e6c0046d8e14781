// Interned names, frames and stacks. Threads come here only when their own caches
// miss. It holds no reference to any Python object.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "interpreter.h"
#include "log.h"

namespace torchblame {

enum FrameKind : int8_t { kPythonFrame = 0, kScriptFrame = 1 };

struct Stack {
  int32_t id = kNone;
  bool in_compiler = false;  // frames below torch.compile's entry are left out
};

// Gives each distinct row an id, and hands new rows out once.
template <class Row>
class Interned {
 public:
  int32_t id(const Row& row) {
    const auto [entry, added] = ids_.try_emplace(row, static_cast<int32_t>(rows_.size()));
    if (added) rows_.push_back(&entry->first);
    return entry->second;
  }
  bool has(const Row& row) const { return ids_.contains(row); }
  size_t size() const { return rows_.size(); }
  const Row& operator[](int32_t id) const { return *rows_[id]; }

  template <class Visit>
  void drain(Visit visit) {
    for (; drained_ < rows_.size(); ++drained_) visit(int32_t(drained_), *rows_[drained_]);
  }

 private:
  std::map<Row, int32_t> ids_;
  std::vector<const Row*> rows_;
  size_t drained_ = 0;
};

// A descendant of a scripted module, which TorchScript names only by its last attribute.
struct ScriptChild {
  std::string path, type;
  int32_t id;
};

// Where torch.compile's compiler is entered: the end of a file's name, the start of a function's.
using CompilerEntries = std::vector<std::pair<std::string, std::string>>;

struct CatalogContents {
  struct Code {
    CodeHeader header;
    int32_t file, function;
    std::string line_table;
    bool starts_compiler;
    bool was_alive;  // a sampler may read one that has just died, whose successor looks the same
  };

  struct Place {
    int32_t file, function;
    int line;
    bool starts_compiler;
  };

  Interned<std::string> names;
  Interned<std::string> frame_texts;
  Interned<std::tuple<int32_t, int32_t, int32_t, int8_t>> frames;  // file, function, line, kind
  Interned<std::tuple<int32_t, int32_t, int32_t>> stacks;          // parent, frame, module
  std::unordered_map<const void*, Code> codes;
  std::unordered_map<const void*, int32_t> modules;
  std::unordered_map<int32_t, std::vector<ScriptChild>> script_children;
  CompilerEntries compiler_entries;
  size_t most_stacks = SIZE_MAX;  // from there on, a new stack counts as its longest known part

  int32_t child(int32_t parent, const std::string& file, const std::string& function, int line,
                FrameKind kind, int32_t module) {
    const int32_t frame = frames.id({frame_texts.id(file), frame_texts.id(function), line, kind});
    return stacks.id({parent, frame, module});
  }

  template <class Memory>
  std::optional<Place> place_of(Memory& memory, const Position& at) {
    const Code* code = find_code(memory, at.code);
    const ptrdiff_t index = instruction_index(at);
    if (!code || index < -1 || index > code->header.units) return std::nullopt;
    const int line = line_at(code->line_table, code->header.first_line, index);
    return Place{code->file, code->function, line, code->starts_compiler};
  }

  template <class Memory>
  std::optional<Stack> child(Memory& memory, int32_t parent, const Position& at, int32_t module) {
    const auto place = place_of(memory, at);
    if (!place) return std::nullopt;
    const int32_t frame = frames.id({place->file, place->function, place->line, kPythonFrame});
    if (stacks.size() >= most_stacks && !stacks.has({parent, frame, module})) {
      return Stack{parent, true};
    }
    return Stack{stacks.id({parent, frame, module}), place->starts_compiler};
  }

  int32_t module_at(const void* address) const {
    const auto found = modules.find(address);
    return found == modules.end() ? kNone : found->second;
  }

  int32_t innermost_module(int32_t stack) const {
    while (stack != kNone) {
      const auto [parent, frame, module] = stacks[stack];
      if (module != kNone) return module;
      stack = parent;
    }
    return kNone;
  }

 private:
  template <class Memory>
  const Code* find_code(Memory& memory, const PyCodeObject* address) {
    const auto header = read_code_header(memory, address);
    if (!header) return nullptr;
    const auto known = codes.find(address);
    constexpr bool is_alive = std::is_same_v<Memory, OwnMemory>;
    if (known != codes.end() && known->second.header == *header &&
        (known->second.was_alive || !is_alive)) {
      return &known->second;
    }

    const auto file = read_text(memory, header->file);
    const auto function = read_text(memory, header->function);
    auto line_table = read_bytes(memory, header->line_table);
    if (!file || !function || !line_table) return nullptr;
    bool starts_compiler = false;
    for (const auto& [file_end, function_start] : compiler_entries) {
      starts_compiler |= file->ends_with(file_end) && function->starts_with(function_start);
    }
    return &(codes[address] = {*header, frame_texts.id(*file), frame_texts.id(*function),
                               std::move(*line_table), starts_compiler, is_alive});
  }
};

// Raised when a known code object or module dies, since caches are keyed by their addresses.
inline std::atomic<uint64_t> address_epoch{1};

struct Catalog : CatalogContents {
  std::mutex lock;

  void clear() {
    std::lock_guard clearing(lock);
    static_cast<CatalogContents&>(*this) = {};
  }

  void forget_code(const void* code) {
    std::lock_guard forgetting(lock);
    if (codes.erase(code)) ++address_epoch;
  }
};

// The recording's. Globals are never destroyed: daemon threads may be inside an operator at exit.
inline Catalog& catalog = *new Catalog;

}  // namespace torchblame
