#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "bindings/python_queue.h"
#include "bindings/tensor_view.h"

namespace shoal {

// Stands in front of one of the torch plugin's blocking collectives, whose checks in Python would
// take longer than a small exchange. It serves the usual call: a plain tensor, perhaps an op, a
// root and a name, and defaults for the rest. All else, and so every error, is left to the general
// function.
class Shortcut {
 public:
  // `plugins/torch/_shortcuts.py` describes the fields.
  explicit Shortcut(const pybind11::handle& description);

  // The arguments are as vectorcall gives them. Returns null if nothing has been started.
  [[nodiscard]] pybind11::object attempt(PyObject* const* arguments, size_t positional,
                                         PyObject* keywords) const;
  [[nodiscard]] PyObject* general() const { return general_.ptr(); }

 private:
  struct Parameter {
    pybind11::object name;  // Interned.
    pybind11::object usual;
  };
  struct Call {
    pybind11::handle tensor;
    pybind11::handle name = Py_None;
    ReduceOp op = ReduceOp::kSum;
    int64_t root = -1;
  };

  [[nodiscard]] std::optional<Call> read(PyObject* const* arguments, size_t positional,
                                         PyObject* keywords) const;
  bool take(size_t index, pybind11::handle value, Call& call) const;
  [[nodiscard]] pybind11::object open_queue() const;
  [[nodiscard]] bool keeps_shape() const {
    return kind_ == Kind::kAllreduce || kind_ == Kind::kBroadcast;
  }
  [[nodiscard]] bool is_plain(pybind11::handle tensor) const;
  [[nodiscard]] pybind11::object allreduce_or_broadcast(PythonQueue& queue, const Call& call,
                                                        Request& request) const;
  [[nodiscard]] pybind11::object reducescatter(PythonQueue& queue, const Call& call,
                                               Request& request,
                                               std::span<const int64_t> shape) const;

  pybind11::object general_;
  Kind kind_;
  pybind11::object make_output_;
  pybind11::object tensor_type_;
  pybind11::object is_neg_;
  pybind11::dict session_;
  size_t positional_;
  std::vector<Parameter> parameters_;
};

}  // namespace shoal
