// The smallest blocking calls, bound without pybind11, whose dispatch would be a third of each.

#include <exception>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "bindings/parts.h"
#include "bindings/python_queue.h"
#include "bindings/tensor_view.h"

namespace py = pybind11;

namespace shoal {
namespace {

using Arguments = std::span<PyObject* const>;

// As the output of a reducescatter, or else like the tensor.
py::object make_output(py::handle make, py::handle tensor, const Request& request,
                       std::span<const int64_t> shape, int ranks) {
  if (request.signature.kind != Kind::kReducescatter) {
    return make.is_none() ? py::reinterpret_borrow<py::object>(tensor) : make(tensor);
  }
  const py::tuple arguments(1 + shape.size());
  arguments[0] = tensor;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    arguments[1 + axis] = shape[axis] / (axis == 0 ? ranks : 1);
  }
  return make(*arguments);
}

// Takes the tensor, the op, the name, and None or what makes the output. Returns that, or None if
// the request has not been started. An allreduce that is too large for the lane takes the queue.
template <Kind kKind>
py::object at_once(PythonQueue& queue, Arguments arguments) {
  if (arguments.size() != 4) {
    throw py::type_error("expected four arguments");
  }
  const py::handle tensor = arguments[0];
  const py::handle name = arguments[2];
  const auto op = PyLong_CheckExact(arguments[1]) != 0 ? PyLong_AsLong(arguments[1]) : -1;
  const int ranks = queue.segment().ranks();
  const auto source = current_timeline() ? std::nullopt : view_if_plain_and_real(tensor);
  if (!source || !std::in_range<uint8_t>(op) || name_of(static_cast<ReduceOp>(op)).empty() ||
      (!name.is_none() && PyUnicode_AsUTF8(name.ptr()) == nullptr) ||
      (kKind != Kind::kAllreduce && (source->shape.empty() || source->shape[0] % ranks != 0))) {
    PyErr_Clear();
    return py::none();
  }
  Request request;
  request.bytes = source->bytes;
  if (!queue.queue().may_go_express(request)) {
    if (kKind != Kind::kAllreduce) {
      return py::none();
    }
    const py::object output = make_output(arguments[3], tensor, request, {}, ranks);
    return queue.allreduce(tensor, output, static_cast<int>(op), 1, 1,
                           {name, py::none(), py::none(), true});
  }
  request.signature.kind = kKind;
  request.signature.op = static_cast<ReduceOp>(op);
  request.signature.dtype = source->dtype;
  for (const int64_t extent : source->shape) {
    request.signature.shape.append(extent);
  }
  if (!name.is_none()) {
    request.name = name.cast<std::string>();
  }
  request.input = request.output = source->data;
  const py::object output = make_output(arguments[3], tensor, request, source->shape, ranks);
  if (!output.is(tensor)) {
    const TensorView target = view_tensor(output, true);
    if (target.bytes * (kKind == Kind::kReducescatter ? ranks : 1) != request.bytes) {
      throw std::invalid_argument("the output has the wrong size");
    }
    request.output = target.data;
  }
  return queue.queue().try_express(request) ? output : py::none();
}

py::object barrier(PythonQueue& queue, Arguments /*none*/) {
  queue.barrier();
  return py::none();
}

template <py::object (*kFunction)(PythonQueue&, Arguments)>
PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    auto& queue = py::handle(self).cast<PythonQueue&>();
    return kFunction(queue, {arguments, static_cast<size_t>(count)}).release().ptr();
  } catch (const std::exception&) {
    // Only a function of pybind11's own turns it into Python's.
    const py::cpp_function rethrow(
        [thrown = std::current_exception()] { std::rethrow_exception(thrown); });
    return PyObject_CallNoArgs(rethrow.ptr());
  }
}

template <py::object (*kFunction)(PythonQueue&, Arguments)>
void define(py::handle type, const char* name) {
  static PyMethodDef method{
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call<kFunction>)),
      METH_FASTCALL, nullptr};
  type.attr(name) = py::reinterpret_steal<py::object>(
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &method));
}

}  // namespace

void bind_express(const py::module_& module) {
  const py::object type = module.attr("Queue");
  define<at_once<Kind::kAllreduce>>(type, "allreduce_at_once");
  define<at_once<Kind::kAlltoall>>(type, "alltoall_at_once");
  define<at_once<Kind::kReducescatter>>(type, "reducescatter_at_once");
  define<barrier>(type, "barrier");
}

}  // namespace shoal
