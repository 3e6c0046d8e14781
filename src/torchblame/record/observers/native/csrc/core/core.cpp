// The part of the native observer that depends on Python's version. core.pyi has its interface.
#define PY_SSIZE_T_CLEAN
#include "interpreter.h"  // first, as Python.h requires

#include "c_calls.h"
#include "connection.h"
#include "heap_probe.h"
#include "lifecycle.h"

namespace torchblame {
namespace {

PyObject* connect(PyObject*, PyObject* arguments) {
  const char* path;
  if (!PyArg_ParseTuple(arguments, "y", &path)) return nullptr;
  connect_bridge(path);
  Py_RETURN_NONE;
}

void need_bridge() {
  if (!bridge.watch_operators) throw std::logic_error("the bridge to torch is not connected");
}

// Kept apart from any catalog, since a recording and the pulse both start from them.
CompilerEntries& compiler_entries = *new CompilerEntries;

PyObject* open(PyObject*, PyObject* arguments) {
  int stacks, memory, through_pipe, self_is_cell;
  PyObject *call_code, *tracing_state, *namer;
  if (!PyArg_ParseTuple(arguments, "pppO!pO!O", &stacks, &memory, &through_pipe,
                        &PyCode_Type, &call_code, &self_is_cell, &PyCFunction_Type, &tracing_state,
                        &namer)) {
    return nullptr;
  }
  need_bridge();
  PyMethodDef* method = reinterpret_cast<PyCFunctionObject*>(tracing_state)->m_ml;
  if (!detour_for(*method)) {
    return PyErr_Format(PyExc_RuntimeError, "this torch calls modules in an unknown way");
  }
  open_recording({stacks != 0}, through_pipe);
  {
    std::lock_guard lock(catalog.lock);
    catalog.compiler_entries = compiler_entries;
  }
  module_call_code = reinterpret_cast<PyCodeObject*>(Py_NewRef(call_code));
  module_self_is_cell = self_is_cell;
  tracing_state_method = method;
  tracing_state_entry = method->ml_meth;
  Py_XSETREF(name_module, Py_NewRef(namer));
  return PyBool_FromLong(memory && bridge.follow_cpu_memory());
}

PyObject* close(PyObject*, PyObject*) {
  need_bridge();
  close_recording();
  Py_CLEAR(name_module);
  Py_RETURN_NONE;
}

template <void (*action)()>
PyObject* call(PyObject*, PyObject*) {
  action();
  Py_RETURN_NONE;
}

template <void (*Bridge::*action)()>
PyObject* call_bridge(PyObject*, PyObject*) {
  need_bridge();
  (bridge.*action)();
  Py_RETURN_NONE;
}

void catch_up() {
  std::lock_guard lock(ledger_lock);
  ledger.catch_up();
}

PyObject* drain(PyObject*, PyObject*) {
  Drained drained;
  bool filled = false;
  Py_BEGIN_ALLOW_THREADS;
  quietly([&] {
    drained.fill();
    filled = true;
  });
  Py_END_ALLOW_THREADS;
  return filled ? drained.to_python() : PyErr_NoMemory();
}

PyObject* captured_bytes(PyObject*, PyObject*) {
  return PyLong_FromLongLong(filled_chunks * kChunkBytes);
}

PyObject* take_lost(PyObject*, PyObject*) { return PyBool_FromLong(events_lost.exchange(false)); }

PyObject* take_memory_level(PyObject*, PyObject*) {
  std::unique_lock lock(ledger_lock);
  const auto level = ledger.take_level();
  lock.unlock();
  return Py_BuildValue("LLi", (long long)level.live, (long long)level.peak, level.peak_stack);
}

PyObject* adopt_storage(PyObject*, PyObject* address) {
  void* storage = PyLong_AsVoidPtr(address);
  if (!storage) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  try {
    if (recording_is_open) bridge.adopt_storage(storage);
  } catch (const std::exception&) {
    // A fake or functional tensor's storage has no data to ask for.
  }
  Py_RETURN_NONE;
}

PyObject* name(PyObject*, PyObject* arguments) {
  const char* text;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(arguments, "y#", &text, &size)) return nullptr;
  return PyLong_FromLong(this_thread().names->by_content({text, size_t(size)}).id);
}

PyObject* stack(PyObject*, PyObject*) {
  return PyLong_FromLong(this_thread().stack_under(own_top_frame()).id);
}

PyObject* child_stack(PyObject*, PyObject* arguments) {
  int parent, line, module;
  const char *file, *function;
  if (!PyArg_ParseTuple(arguments, "iyyii", &parent, &file, &function, &line, &module)) {
    return nullptr;
  }
  std::lock_guard lock(catalog.lock);
  return PyLong_FromLong(catalog.child(parent, file, function, line, kPythonFrame, module));
}

PyObject* add_module(PyObject*, PyObject* arguments) {
  unsigned long long address;
  int id;
  if (!PyArg_ParseTuple(arguments, "Ki", &address, &id)) return nullptr;
  std::lock_guard lock(catalog.lock);
  catalog.modules[reinterpret_cast<const void*>(address)] = id;
  Py_RETURN_NONE;
}

// Serves as a weak reference's callback, hence the second argument.
PyObject* forget_module(PyObject*, PyObject* arguments) {
  unsigned long long address;
  PyObject* reference;
  if (!PyArg_ParseTuple(arguments, "KO", &address, &reference)) return nullptr;
  std::lock_guard lock(catalog.lock);
  if (catalog.modules.erase(reinterpret_cast<const void*>(address))) ++address_epoch;
  Py_RETURN_NONE;
}

PyObject* add_script_child(PyObject*, PyObject* arguments) {
  int parent, id;
  const char *path, *type;
  if (!PyArg_ParseTuple(arguments, "issi", &parent, &path, &type, &id)) return nullptr;
  std::lock_guard lock(catalog.lock);
  auto& children = catalog.script_children[parent];
  std::erase_if(children, [&](const ScriptChild& child) { return child.path == path; });
  children.push_back({path, type, id});
  Py_RETURN_NONE;
}

PyObject* add_compiler_entry(PyObject*, PyObject* arguments) {
  const char *file_end, *function_start;
  if (!PyArg_ParseTuple(arguments, "ss", &file_end, &function_start)) return nullptr;
  compiler_entries.emplace_back(file_end, function_start);
  Py_RETURN_NONE;
}

PyObject* set_import_code(PyObject*, PyObject* code) {
  import_code = PyCode_Check(code) ? reinterpret_cast<PyCodeObject*>(code) : nullptr;
  Py_RETURN_NONE;
}

PyObject* start_pulse(PyObject*, PyObject* arguments) {
  const char *path, *identity;
  int counts, with_stacks, through_pipe;
  if (!PyArg_ParseTuple(arguments, "yyppp", &path, &identity, &counts, &with_stacks,
                        &through_pipe)) {
    return nullptr;
  }
  stop_pulse();
  pulse = new Pulse({path, counts != 0, with_stacks != 0, through_pipe != 0}, identity,
                    compiler_entries);
  watch_code_deaths();
  Py_RETURN_NONE;
}

PyObject* take_pulse(PyObject*, PyObject*) { return pulse ? pulse->take() : Py_NewRef(Py_None); }

PyObject* set_identity(PyObject*, PyObject* json) {
  const char* text = PyBytes_AsString(json);
  if (text && pulse) pulse->set_identity(text);
  return text ? Py_NewRef(Py_None) : nullptr;
}

PyObject* set_stage(PyObject*, PyObject* stage) {
  const char* text = PyBytes_AsString(stage);
  if (text && pulse) pulse->set_stage(text);
  return text ? Py_NewRef(Py_None) : nullptr;
}

PyObject* note_step(PyObject*, PyObject* arguments) {
  long long thread, end_ns;
  if (!PyArg_ParseTuple(arguments, "LL", &thread, &end_ns)) return nullptr;
  if (pulse) pulse->note_step(thread, end_ns);
  Py_RETURN_NONE;
}

// For `gc.callbacks`. A callback written in Python could swallow a Ctrl-C.
PyObject* note_collection(PyObject*, PyObject* arguments) {
  static Ticks start = 0;
  const char* phase;
  PyObject* details;
  if (!PyArg_ParseTuple(arguments, "sO!", &phase, &PyDict_Type, &details)) return nullptr;
  PyObject* age = PyDict_GetItemString(details, "generation");
  if (!age || PyLong_AsLong(age) < 2) Py_RETURN_NONE;
  if (std::strcmp(phase, "start") == 0) {
    start = ticks();
  } else if (start) {
    quietly([] {
      Thread& thread = this_thread();
      const int32_t name = thread.names->by_content("garbage collection").id;
      thread.ranges.append({std::exchange(start, 0), ticks(), thread.id, name, kNone, kCollection});
    });
  }
  Py_RETURN_NONE;
}

void ignore_this_thread() { ignored_thread = syscall(SYS_gettid); }

// Each live thread's `pthread_t` and its id, since CUPTI may name a thread by the first.
PyObject* thread_handles(PyObject*, PyObject*) {
  Columns<int64_t, int64_t> known;
  std::unique_lock lock(threads_lock);
  for (const Thread* thread : threads) {
    if (!thread->exited) known.add(static_cast<int64_t>(thread->handle), thread->id);
  }
  lock.unlock();
  return known.to_python();
}

// The self-check: the caller's frames as the sampler would read them, innermost first. A layout
// that differs from the headers gives a wrong answer here, and not a crash in an operator.
PyObject* read_own_frames(PyObject*, PyObject*) {
  const auto memory = std::make_unique<ForeignMemory>(false);
  std::vector<Position> positions;
  Columns<std::string, int32_t> frames;
  walk(*memory, top_frame(*memory, PyThreadState_Get()), 1 << 20, positions);
  for (const Position& position : positions) {
    const auto code = read_code_header(*memory, position.code);
    if (!code) break;
    const auto table = read_bytes(*memory, code->line_table).value_or("");
    frames.add(read_text(*memory, code->function).value_or(""),
               line_at(table, code->first_line, instruction_index(position)));
  }
  return frames.to_python();
}

// No C++ exception may unwind through the interpreter.
template <PyCFunction function>
PyObject* guarded(PyObject* self, PyObject* arguments) {
  try {
    return function(self, arguments);
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

PyMethodDef methods[] = {
    {"connect", guarded<connect>, METH_VARARGS, nullptr},
    {"open", guarded<open>, METH_VARARGS, nullptr},
    {"close", guarded<close>, METH_NOARGS, nullptr},
    {"record_inputs", guarded<call<want_inputs<true>>>, METH_NOARGS, nullptr},
    {"skip_inputs", guarded<call<want_inputs<false>>>, METH_NOARGS, nullptr},
    {"start", guarded<call<start_observing>>, METH_NOARGS, nullptr},
    {"stop", guarded<call<stop_observing>>, METH_NOARGS, nullptr},
    {"close_optimizer_ranges", guarded<call<close_optimizer_ranges>>, METH_NOARGS, nullptr},
    {"catch_up", guarded<call<catch_up>>, METH_NOARGS, nullptr},
    {"ignore_this_thread", guarded<call<ignore_this_thread>>, METH_NOARGS, nullptr},
    {"follow_device_memory", guarded<call_bridge<&Bridge::follow_device_memory>>, METH_NOARGS,
     nullptr},
    {"unfollow_device_memory", guarded<call_bridge<&Bridge::unfollow_device_memory>>, METH_NOARGS,
     nullptr},
    {"set_kineto_aside", guarded<call_bridge<&Bridge::set_kineto_aside>>, METH_NOARGS, nullptr},
    {"put_kineto_back", guarded<call_bridge<&Bridge::put_kineto_back>>, METH_NOARGS, nullptr},
    {"start_nvtx", guarded<call_bridge<&Bridge::start_nvtx>>, METH_NOARGS, nullptr},
    {"thread_handles", guarded<thread_handles>, METH_NOARGS, nullptr},
    {"watch_c_calls", guarded<call<watch_c_calls>>, METH_NOARGS, nullptr},
    {"pause_c_calls", guarded<call<pause_c_calls>>, METH_NOARGS, nullptr},
    {"unwatch_c_calls", guarded<call<unwatch_c_calls>>, METH_NOARGS, nullptr},
    {"take_c_calls", guarded<take_c_calls>, METH_NOARGS, nullptr},
    {"drain", guarded<drain>, METH_NOARGS, nullptr},
    {"captured_bytes", guarded<captured_bytes>, METH_NOARGS, nullptr},
    {"take_lost", guarded<take_lost>, METH_NOARGS, nullptr},
    {"take_memory_level", guarded<take_memory_level>, METH_NOARGS, nullptr},
    {"adopt_storage", guarded<adopt_storage>, METH_O, nullptr},
    {"start_heap_probe", guarded<start_heap_probe>, METH_O, nullptr},
    {"read_heap_probe", guarded<read_heap_probe>, METH_NOARGS, nullptr},
    {"stop_heap_probe", guarded<call<stop_heap_probe>>, METH_NOARGS, nullptr},
    {"name", guarded<name>, METH_VARARGS, nullptr},
    {"stack", guarded<stack>, METH_NOARGS, nullptr},
    {"child_stack", guarded<child_stack>, METH_VARARGS, nullptr},
    {"add_module", guarded<add_module>, METH_VARARGS, nullptr},
    {"forget_module", guarded<forget_module>, METH_VARARGS, nullptr},
    {"add_script_child", guarded<add_script_child>, METH_VARARGS, nullptr},
    {"add_compiler_entry", guarded<add_compiler_entry>, METH_VARARGS, nullptr},
    {"fold_imports", guarded<set_import_code>, METH_O, nullptr},
    {"start_pulse", guarded<start_pulse>, METH_VARARGS, nullptr},
    {"stop_pulse", guarded<call<stop_pulse>>, METH_NOARGS, nullptr},
    {"take_pulse", guarded<take_pulse>, METH_NOARGS, nullptr},
    {"set_identity", guarded<set_identity>, METH_O, nullptr},
    {"set_stage", guarded<set_stage>, METH_O, nullptr},
    {"note_step", guarded<note_step>, METH_VARARGS, nullptr},
    {"note_collection", guarded<note_collection>, METH_VARARGS, nullptr},
    {"read_own_frames", guarded<read_own_frames>, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_torchblame_native", nullptr, -1,     methods,
                          nullptr,               nullptr,              nullptr, nullptr};

}  // namespace
}  // namespace torchblame

PyMODINIT_FUNC PyInit__torchblame_native() {
  torchblame::survive_forks();
  return PyModule_Create(&torchblame::definition);
}
