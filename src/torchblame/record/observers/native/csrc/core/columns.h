// A table on its way to Python.
#pragma once

#include <tuple>
#include <utility>

#include "interpreter.h"

namespace torchblame {

template <class... Types>
class Columns {
 public:
  void add(Types... values) { add_each(std::index_sequence_for<Types...>{}, values...); }

  // Growing a row at a time would touch twice the memory. More rows may come while these are added.
  void expect(size_t rows) {
    const size_t room = std::get<0>(columns_).size() + rows + rows / 8;
    std::apply([room](auto&... column) { (column.reserve(room), ...); }, columns_);
  }

  // A tuple with packed bytes for each integer column, and a list for each text column. Each is
  // freed once it is copied, so that the table is never held twice.
  PyObject* to_python() {
    return std::apply(
        [](auto&... column) {
          PyObject* tuple = PyTuple_New(sizeof...(Types));
          Py_ssize_t i = 0;
          if (tuple) (PyTuple_SET_ITEM(tuple, i++, convert(std::exchange(column, {}))), ...);
          if (PyErr_Occurred()) Py_CLEAR(tuple);
          return tuple;
        },
        columns_);
  }

 private:
  template <size_t... I>
  void add_each(std::index_sequence<I...>, Types... values) {
    (std::get<I>(columns_).push_back(std::as_const(values)), ...);
  }

  // Python's own texts come with their surrogates; torch's may hold any bytes.
  static PyObject* decode(const std::string& text) {
    if (PyErr_Occurred()) return nullptr;
    PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogatepass");
    if (decoded || !PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) return decoded;
    PyErr_Clear();
    return PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogateescape");
  }

  template <class Integer>
  static PyObject* convert(const std::vector<Integer>& column) {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(column.data()),
                                     column.size() * sizeof(Integer));
  }

  static PyObject* convert(const std::vector<std::string>& column) {
    PyObject* list = PyList_New(column.size());
    for (size_t i = 0; list && i < column.size(); ++i) {
      PyList_SET_ITEM(list, i, decode(column[i]));
    }
    return list;
  }

  std::tuple<std::vector<Types>...> columns_;
};

}  // namespace torchblame
