#pragma once

#include <pybind11/pybind11.h>

#include <exception>

namespace shoal {

// Runs the body of a call that is bound without pybind11, whose dispatch takes some tenths of a
// microsecond. Returns a new reference, or null with an exception set.
template <typename Body>
PyObject* result_or_exception(Body body) {
  try {
    return body().release().ptr();
  } catch (const std::exception&) {
    // Only a function of pybind11's own turns it into Python's.
    const pybind11::cpp_function rethrow(
        [thrown = std::current_exception()] { std::rethrow_exception(thrown); });
    return PyObject_CallNoArgs(rethrow.ptr());
  }
}

// Takes the result of a function of Python's C interface.
inline pybind11::object owned(PyObject* result) {
  if (result == nullptr) {
    throw pybind11::error_already_set();
  }
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

}  // namespace shoal
