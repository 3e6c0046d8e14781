// Everything that depends on CPython's private layout, and so on its version.
//
// Nothing here needs the GIL. `Memory` is OwnMemory for the calling thread's frames, which cannot
// change while it is inside an operator, and ForeignMemory for those of other threads.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "torchblame's native observer knows Python 3.11 to 3.14, with the GIL"
#endif

#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_structs.h>
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

#include <cstddef>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

namespace torchblame {

using Frame = _PyInterpreterFrame;

struct OwnMemory {
  template <class T>
  bool read(const T* from, T& to) const {
    to = *from;
    return true;
  }
  bool copy(const void* from, void* to, size_t size) const {
    std::memcpy(to, from, size);
    return true;
  }
};

// One frame of a walk. An instruction's address identifies its code object too.
struct Position {
  const PyCodeObject* code;
  const void* instruction;
  const void* module;  // `self`, in the frame that enters a module
};

// `Module._call_impl`
inline const PyCodeObject* module_call_code = nullptr;
inline bool module_self_is_cell = false;

template <class Memory>
const Frame* top_frame(Memory& memory, const PyThreadState* thread) {
  Frame* frame = nullptr;
#if PY_VERSION_HEX >= 0x030D0000
  memory.read(&thread->current_frame, frame);
#else
  _PyCFrame* c_frame = nullptr;
  if (memory.read(&thread->cframe, c_frame) && c_frame) memory.read(&c_frame->current_frame, frame);
#endif
  return frame;
}

// Not cached: autograd's threads get a new thread state each time they enter Python.
inline const Frame* own_top_frame() {
  OwnMemory memory;
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  return thread ? top_frame(memory, thread) : nullptr;
}

template <class Memory>
const void* read_instruction(Memory& memory, const Frame* frame) {
  _Py_CODEUNIT* instruction = nullptr;
#if PY_VERSION_HEX >= 0x030D0000
  memory.read(&frame->instr_ptr, instruction);
#else
  memory.read(&frame->prev_instr, instruction);
#endif
  return instruction;
}

template <class Memory, class Slot>
const void* read_object(Memory& memory, const Slot* slot) {
  static_assert(sizeof(Slot) == sizeof(uintptr_t));
  uintptr_t bits = 0;
  memory.copy(slot, &bits, sizeof bits);
  return reinterpret_cast<const void*>(bits & ~uintptr_t{3});  // 3.14 tags the low bits
}

template <class Memory>
const PyCodeObject* frame_code(Memory& memory, const Frame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return static_cast<const PyCodeObject*>(read_object(memory, &frame->f_executable));
#else
  return static_cast<const PyCodeObject*>(read_object(memory, &frame->f_code));
#endif
}

template <class Memory>
const void* frame_module(Memory& memory, const Frame* frame) {
  const void* self = read_object(memory, &frame->localsplus[0]);
  if (!self || !module_self_is_cell) return self;
  return read_object(memory, &static_cast<const PyCellObject*>(self)->ob_ref);
}

// From 3.12, the interpreter pushes a frame of its own wherever C calls Python.
inline bool is_shim([[maybe_unused]] char owner) {
#if PY_VERSION_HEX >= 0x030E0000
  return owner >= FRAME_OWNED_BY_INTERPRETER;
#elif PY_VERSION_HEX >= 0x030C0000
  return owner == FRAME_OWNED_BY_CSTACK;
#else
  return false;
#endif
}

// Innermost first. False when the chain is torn, or longer than `most`.
template <class Memory>
bool walk(Memory& memory, const Frame* frame, size_t most, std::vector<Position>& positions,
          bool with_modules = true) {
  positions.clear();
  for (size_t seen = 0; frame; ++seen) {
    char owner;
    Frame* previous;
    if (seen == most || !memory.read(&frame->owner, owner) ||
        !memory.read(&frame->previous, previous)) {
      return false;
    }
    if (!is_shim(owner)) {
      const PyCodeObject* code = frame_code(memory, frame);
      const bool enters = with_modules && code == module_call_code;
      positions.push_back(
          {code, read_instruction(memory, frame), enters ? frame_module(memory, frame) : nullptr});
    }
    frame = previous;
  }
  return true;
}

// The fields that tell one code object from a later one at the same address.
struct CodeHeader {
  PyObject *file, *function, *line_table;
  int first_line;
  Py_ssize_t units;
  bool operator==(const CodeHeader&) const = default;
};

template <class Memory>
bool has_type(Memory& memory, const void* object, const PyTypeObject& type) {
  PyTypeObject* actual;
  return object && memory.read(&static_cast<const PyObject*>(object)->ob_type, actual) &&
         actual == &type;
}

template <class Memory>
std::optional<CodeHeader> read_code_header(Memory& memory, const PyCodeObject* code) {
  CodeHeader header;
  if (has_type(memory, code, PyCode_Type) && memory.read(&code->co_filename, header.file) &&
      memory.read(&code->co_qualname, header.function) &&
      memory.read(&code->co_linetable, header.line_table) &&
      memory.read(&code->co_firstlineno, header.first_line) &&
      memory.read(&code->ob_base.ob_size, header.units)) {
    return header;
  }
  return std::nullopt;
}

// As Python's `surrogatepass` does it: a path that isn't UTF-8 has lone surrogates for its bytes.
inline void append_utf8(std::string& text, uint32_t c) {
  if (c > 0x10FFFF) c = 0xFFFD;
  if (c < 0x80) return text.push_back(static_cast<char>(c));
  const int tail = c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
  text.push_back(static_cast<char>((0xFF80 >> tail) | (c >> (6 * tail))));
  for (int i = tail - 1; i >= 0; --i) text.push_back(static_cast<char>(0x80 | ((c >> 6 * i) & 63)));
}

template <class Memory>
std::optional<std::string> read_text(Memory& memory, const PyObject* object) {
  PyASCIIObject head;
  if (!memory.copy(object, &head, sizeof head)) return std::nullopt;
  if (!head.state.compact) return "<unknown>";  // a subclass of str
  const size_t width = head.state.kind;
  if (Py_TYPE(&head.ob_base) != &PyUnicode_Type || head.length < 0 || head.length > 65536 ||
      width == 0 || width > 4) {
    return std::nullopt;
  }
  const size_t offset = head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
  std::string raw(head.length * width, '\0'), text;
  if (!memory.copy(reinterpret_cast<const char*>(object) + offset, raw.data(), raw.size())) {
    return std::nullopt;
  }
  for (Py_ssize_t i = 0; i < head.length; ++i) {
    append_utf8(text, PyUnicode_READ(width, raw.data(), i));
  }
  return text;
}

template <class Memory>
std::optional<std::string> read_bytes(Memory& memory, const PyObject* object) {
  const auto* bytes = reinterpret_cast<const PyBytesObject*>(object);
  Py_ssize_t size;
  if (!has_type(memory, object, PyBytes_Type) || !memory.read(&bytes->ob_base.ob_size, size) ||
      size < 0 || size > (64 << 20)) {
    return std::nullopt;
  }
  std::string data(size, '\0');
  if (!memory.copy(bytes->ob_sval, data.data(), size)) return std::nullopt;
  return data;
}

// In two-byte code units; -1 in a 3.11 frame that has not begun.
inline ptrdiff_t instruction_index(const Position& position) {
  const auto first = reinterpret_cast<intptr_t>(position.code) +
                     static_cast<intptr_t>(offsetof(PyCodeObject, co_code_adaptive));
  return (reinterpret_cast<intptr_t>(position.instruction) - first) / 2;
}

// Decodes `co_linetable`. PyCode_Addr2Line needs a live code object, which the sampler lacks.
// An instruction with no line of its own gets the one before it.
inline int line_at(const std::string& table, int line, ptrdiff_t index) {
  const auto byte = [&](size_t i) { return static_cast<uint8_t>(table[i]); };
  ptrdiff_t covered = 0;
  for (size_t i = 0; i < table.size() && covered <= index;) {
    const int form = (byte(i) >> 3) & 15;
    covered += (byte(i++) & 7) + 1;
    if (form == 11 || form == 12) {
      line += form - 10;
    } else if (form == 13 || form == 14) {
      uint32_t zigzag = 0;
      for (int shift = 0; i < table.size() && shift < 32; shift += 6) {
        zigzag |= uint32_t(byte(i) & 63) << shift;
        if (!(byte(i++) & 64)) break;
      }
      line += zigzag & 1 ? -int(zigzag >> 1) : int(zigzag >> 1);
    }
    while (i < table.size() && !(byte(i) & 128)) ++i;
  }
  return line;
}

}  // namespace torchblame
