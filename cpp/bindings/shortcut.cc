#include "bindings/shortcut.h"

#include <algorithm>
#include <array>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "bindings/fast_call.h"

namespace py = pybind11;

namespace shoal {
namespace {

py::object interned(const char* text) { return owned(PyUnicode_InternFromString(text)); }

struct Words {
  py::object op = interned("op");
  py::object name = interned("name");
  py::object root_rank = interned("root_rank");
  py::object queue = interned("queue");
  py::object is_express = interned("is_express");
  py::object requires_grad = interned("requires_grad");
};

const Words& words() {
  // Never destroyed, since Python is gone by then.
  static const auto* words = new Words;
  return *words;
}

void aim_at(py::handle output, size_t bytes, Request& request) {
  const TensorView target = view_tensor(output, true);
  if (target.bytes != bytes) {
    throw std::invalid_argument("the output has the wrong size");
  }
  request.output = target.data;
}

// Its result lies in the core's memory, as does that of the general way.
py::object concatenate(Queue& queue, py::handle tensor, Request& request,
                       std::span<const int64_t> shape) {
  if (request.signature.kind == Kind::kAlltoall) {
    request.gathered = Block(request.bytes);
    request.gathered_rows = shape.front();
    request.output = request.gathered.data();
    if (request.output == nullptr) {
      throw std::bad_alloc();
    }
  }
  if (!queue.try_express(request)) {
    return {};
  }
  request.throw_if_failed();
  return adopt_rows(std::move(request.gathered), request.gathered_rows, tensor);
}

}  // namespace

Shortcut::Shortcut(const py::handle& description)
    : general_(description.attr("general")),
      kind_(description.attr("kind").cast<Kind>()),
      make_output_(description.attr("make_output")),
      tensor_type_(description.attr("tensor_type")),
      is_neg_(tensor_type_.attr("is_neg")),
      session_(description.attr("session")),
      positional_(description.attr("positional").cast<size_t>()) {
  for (const auto& [name, usual] : py::dict(description.attr("defaults"))) {
    parameters_.push_back({.name = interned(name.cast<std::string>().c_str()),
                           .usual = py::reinterpret_borrow<py::object>(usual)});
  }
}

py::object Shortcut::attempt(PyObject* const* arguments, size_t positional,
                             PyObject* keywords) const {
  const py::object held = open_queue();
  const auto call = held ? read(arguments, positional, keywords) : std::nullopt;
  const auto source =
      call && is_plain(call->tensor) ? view_if_plain_and_real(call->tensor) : std::nullopt;
  if (!source || source->shape.size() > kMostAdoptedAxes) {
    return {};
  }
  auto& queue = held.cast<PythonQueue&>();
  Request request;
  request.signature.kind = kind_;
  request.signature.op = call->op;
  request.signature.dtype = source->dtype;
  request.input = request.output = source->data;
  request.bytes = source->bytes;
  if (!call->name.is_none()) {
    request.name = call->name.cast<std::string>();
  }
  if (kind_ == Kind::kBroadcast) {
    if (call->root < 0 || call->root >= queue.segment().ranks()) {
      return {};
    }
    request.signature.root = static_cast<int32_t>(call->root);
  }
  if (!is_dealt(kind_)) {
    request.rows = set_shape(request.signature, source->shape);
  } else if (source->shape.empty() || source->shape.front() % queue.segment().ranks() != 0) {
    return {};
  } else {
    // The lane deals equal parts, so ranks must agree on their rows too.
    for (const int64_t extent : source->shape) {
      request.signature.shape.append(extent);
    }
  }
  if (keeps_shape()) {
    return allreduce_or_broadcast(queue, *call, request);
  }
  if (!queue.queue().may_go_express(request)) {
    return {};
  }
  return kind_ == Kind::kReducescatter
             ? reducescatter(queue, *call, request, source->shape)
             : concatenate(queue.queue(), call->tensor, request, source->shape);
}

std::optional<Shortcut::Call> Shortcut::read(PyObject* const* arguments, size_t positional,
                                             PyObject* keywords) const {
  if (positional == 0 || positional > positional_) {
    return std::nullopt;
  }
  Call call{.tensor = arguments[0], .op = reduces(kind_) ? ReduceOp::kAverage : ReduceOp::kSum};
  for (size_t index = 1; index < positional; ++index) {
    if (!take(index, arguments[index], call)) {
      return std::nullopt;
    }
  }
  for (Py_ssize_t at = 0; keywords != nullptr && at < PyTuple_GET_SIZE(keywords); ++at) {
    const auto found =
        std::ranges::find(parameters_, PyTuple_GET_ITEM(keywords, at),
                          [](const Parameter& parameter) { return parameter.name.ptr(); });
    const size_t index = found - parameters_.begin();
    if (found == parameters_.end() || index < positional ||
        !take(index, arguments[positional + at], call)) {
      return std::nullopt;
    }
  }
  return call;
}

// False if the value is for the general function.
bool Shortcut::take(size_t index, py::handle value, Call& call) const {
  const auto& [name, usual] = parameters_[index];
  if (value.is(usual)) {
    return true;
  }
  if (name.is(words().name) && PyUnicode_CheckExact(value.ptr()) != 0) {
    call.name = value;
    const bool is_text = PyUnicode_AsUTF8AndSize(value.ptr(), nullptr) != nullptr;
    PyErr_Clear();
    return is_text;
  }
  int overflow = 0;
  if (name.is(words().root_rank) && PyLong_CheckExact(value.ptr()) != 0) {
    call.root = PyLong_AsLongAndOverflow(value.ptr(), &overflow);
    return true;
  }
  if (name.is(words().op) && PyLong_CheckExact(value.ptr()) != 0) {
    const auto number = PyLong_AsLongAndOverflow(value.ptr(), &overflow);
    call.op = static_cast<ReduceOp>(number);
    const bool adds = call.op == ReduceOp::kSum || call.op == ReduceOp::kAverage;
    return std::in_range<uint8_t>(number) &&
           (kind_ == Kind::kAllreduce ? !name_of(call.op).empty() : adds);
  }
  return PyFloat_CheckExact(value.ptr()) != 0 && PyFloat_CheckExact(usual.ptr()) != 0 &&
         value.equal(usual);
}

// Null unless the job is on one node, and has a queue now.
py::object Shortcut::open_queue() const {
  static const py::handle queue_type = py::type::handle_of<PythonQueue>();
  const py::handle queue = PyDict_GetItem(session_.ptr(), words().queue.ptr());
  const bool is_open = PyDict_GetItem(session_.ptr(), words().is_express.ptr()) == Py_True &&
                       queue && py::type::handle_of(queue).is(queue_type) && !current_timeline();
  return is_open ? py::reinterpret_borrow<py::object>(queue) : py::object();
}

// DLPack does not carry a pending negation. Only a new tensor can have a gradient to pass on.
bool Shortcut::is_plain(py::handle tensor) const {
  const bool is_in_place = keeps_shape() && make_output_.is_none();
  return py::type::handle_of(tensor).is(tensor_type_) &&
         (is_in_place ||
          owned(PyObject_GetAttr(tensor.ptr(), words().requires_grad.ptr())).ptr() == Py_False) &&
         owned(PyObject_CallOneArg(is_neg_.ptr(), tensor.ptr())).ptr() == Py_False;
}

// What the lane does not finish goes to the queue.
py::object Shortcut::allreduce_or_broadcast(PythonQueue& queue, const Call& call,
                                            Request& request) const {
  auto output = py::reinterpret_borrow<py::object>(call.tensor);
  if (!make_output_.is_none()) {
    output = owned(PyObject_CallOneArg(make_output_.ptr(), call.tensor.ptr()));
    aim_at(output, request.bytes, request);
  }
  if (queue.queue().try_express(request)) {
    return output;
  }
  const PythonQueue::Call how{call.name, py::none(), py::none(), true};
  return kind_ == Kind::kBroadcast
             ? queue.broadcast(call.tensor, output, request.signature.root, how)
             : queue.allreduce(call.tensor, output, static_cast<int>(call.op), 1, 1, how);
}

py::object Shortcut::reducescatter(PythonQueue& queue, const Call& call, Request& request,
                                   std::span<const int64_t> shape) const {
  const int ranks = queue.segment().ranks();
  std::array<py::object, kMostAdoptedAxes> extents;
  std::array<PyObject*, 1 + kMostAdoptedAxes> arguments{call.tensor.ptr()};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    extents.at(axis) = py::int_(shape[axis] / (axis == 0 ? ranks : 1));
    arguments.at(1 + axis) = extents.at(axis).ptr();
  }
  const py::object output =
      owned(PyObject_Vectorcall(make_output_.ptr(), arguments.data(), 1 + shape.size(), nullptr));
  aim_at(output, request.bytes / ranks, request);
  return queue.queue().try_express(request) ? output : py::object();
}

}  // namespace shoal
