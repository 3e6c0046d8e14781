// Counts module calls, and has each module named while it is certain to be alive.
//
// Frames alone cannot tell two calls in a row from one long call, and hooks would change the
// program. But `Module._call_impl` begins by calling the C function `torch._C._get_tracing_state`.
// While observing, its C entry point leads here first. No Python object changes, so nothing that
// torch.compile guards on does.
#pragma once

#include "threads.h"

namespace torchblame {

inline PyMethodDef* tracing_state_method = nullptr;
inline PyCFunction tracing_state_entry = nullptr;
inline PyObject* name_module = nullptr;  // Python: registers the module through `add_module`

inline void note_module_call() {
  OwnMemory memory;
  const Frame* frame = own_top_frame();
  if (!frame || frame_code(memory, frame) != module_call_code) return;
  const void* module = frame_module(memory, frame);
  Thread& thread = this_thread();
  Stack stack = thread.stack_under(frame);
  if (stack.in_compiler) return;

  std::unique_lock lock(catalog.lock);
  const bool named = catalog.module_at(module) != kNone;
  lock.unlock();
  if (!named) {
    PyObject* result =
        PyObject_CallOneArg(name_module, static_cast<PyObject*>(const_cast<void*>(module)));
    if (!result) return;
    Py_DECREF(result);
    stack = this_thread().stack_under(frame);
  }
  thread.module_calls.append({ticks(), stack.id});
}

template <class... Arguments>
PyObject* tracing_state_detour(Arguments... arguments) {
  quietly(note_module_call);
  // `name_module` keeps our own faults to itself, so this is the program's: a signal handler's.
  if (PyErr_Occurred()) return nullptr;
  const auto entry = reinterpret_cast<void (*)()>(tracing_state_entry);
  return reinterpret_cast<PyObject* (*)(Arguments...)>(entry)(arguments...);
}

// pybind11 changed its calling convention in version 3.
inline PyCFunction detour_for(const PyMethodDef& method) {
  const auto erased = [](auto* detour) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(detour));
  };
  if (method.ml_flags == (METH_VARARGS | METH_KEYWORDS)) {
    return erased(&tracing_state_detour<PyObject*, PyObject*, PyObject*>);
  }
  if (method.ml_flags == (METH_FASTCALL | METH_KEYWORDS)) {
    return erased(&tracing_state_detour<PyObject*, PyObject* const*, Py_ssize_t, PyObject*>);
  }
  return nullptr;
}

// A C function's hash is made from its entry point, and Dynamo finds this one in dicts.
inline hashfunc c_function_hash = nullptr;

inline Py_hash_t hash_as_without_detour(PyObject* object) {
  const auto* function = reinterpret_cast<PyCFunctionObject*>(object);
  if (function->m_ml != tracing_state_method) return c_function_hash(object);
  PyMethodDef method = *tracing_state_method;
  method.ml_meth = tracing_state_entry;
  PyCFunctionObject original = *function;
  original.m_ml = &method;
  return c_function_hash(reinterpret_cast<PyObject*>(&original));
}

inline void watch_module_calls(bool watch) {
  if (!tracing_state_method) return;
  if (!c_function_hash) c_function_hash = PyCFunction_Type.tp_hash;
  PyCFunction_Type.tp_hash = watch ? hash_as_without_detour : c_function_hash;
  tracing_state_method->ml_meth = watch ? detour_for(*tracing_state_method) : tracing_state_entry;
}

}  // namespace torchblame
