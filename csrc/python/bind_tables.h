// Tells whether any of many dicts and lists has changed. Each call of `generate` asks that of a model's every
// attribute, and Python's own comparison takes over a millisecond, because it touches each object.
#pragma once

#include "python/binding.h"

namespace vllm_rocm {

// Calls f with a dict's keys and values or a list's items, and then with the table itself, while it returns true.
template <class F>
bool for_each_entry(py::handle table, const F& f) {
  if (PyList_Check(table.ptr())) {
    PyObject** items = PySequence_Fast_ITEMS(table.ptr());
    return std::all_of(items, items + PyList_GET_SIZE(table.ptr()), f) && f(table.ptr());
  }
  if (!PyDict_Check(table.ptr())) {
    throw py::type_error("a table must be a dict or a list");
  }
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(table.ptr(), &at, &key, &value);) {
    if (!f(key) || !f(value)) {
      return false;
    }
  }
  return f(table.ptr());
}

inline py::list entries_of(const py::list& tables) {
  py::list entries;
  for (const py::handle table : tables) {
    for_each_entry(table, [&](PyObject* entry) {
      entries.append(py::handle(entry));
      return true;
    });
  }
  return entries;
}

// Whether `entries_of` would give the very same objects again.
inline bool have_entries(const py::list& tables, const py::list& entries) {
  PyObject** next = PySequence_Fast_ITEMS(entries.ptr());
  PyObject** const end = next + entries.size();
  const auto is_next = [&](PyObject* entry) { return next != end && *next++ == entry; };
  for (const py::handle table : tables) {
    if (!for_each_entry(table, is_next)) {
      return false;
    }
  }
  return next == end;
}

inline void bind_tables(py::module_& module) {
  module.def("entries_of", entries_of);
  module.def("have_entries", have_entries);
}

}  // namespace vllm_rocm
