#include "bindings/python_queue.h"

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "bindings/tensor_view.h"

namespace py = pybind11;

namespace shoal {
namespace {

// A signal that lands on another thread does not end this one's sleep, so it also looks this often.
constexpr std::chrono::milliseconds kSignalCheckInterval{100};

Clock::time_point next_signal_check() { return Clock::now() + kSignalCheckInterval; }

std::string_view text_of(py::handle text) {
  if (PyUnicode_Check(text.ptr()) == 0) {
    throw py::type_error(std::string("name must be a string, not ") + Py_TYPE(text.ptr())->tp_name);
  }
  Py_ssize_t length = 0;
  const char* characters = PyUnicode_AsUTF8AndSize(text.ptr(), &length);
  if (characters == nullptr) {
    throw py::error_already_set();
  }
  return {characters, static_cast<size_t>(length)};
}

// Process-wide, so that a handle from before `shutdown()` never names a later request.
int64_t next_handle() {
  static int64_t last = 0;
  return ++last;
}

}  // namespace

py::object PythonQueue::allreduce(py::handle input, py::handle output, int op, double prescale,
                                  double postscale, const Call& call) {
  if (!std::in_range<uint8_t>(op) || name_of(static_cast<ReduceOp>(op)).empty()) {
    throw std::invalid_argument("op must be Average, Sum, Min, Max or Product, not " +
                                std::to_string(op));
  }
  auto operation = describe(Kind::kAllreduce, input, output, call);
  Signature& signature = operation->request.signature;
  signature.op = static_cast<ReduceOp>(op);
  signature.prescale = prescale;
  signature.postscale = postscale;
  return start(std::move(operation), call.blocking);
}

py::object PythonQueue::broadcast(py::handle input, py::handle output, int root, const Call& call) {
  auto operation = describe(Kind::kBroadcast, input, output, call);
  operation->request.signature.root = root;
  return start(std::move(operation), call.blocking);
}

py::object PythonQueue::allgather(py::handle input, const Call& call) {
  return start(describe(Kind::kAllgather, input, py::none(), call), call.blocking);
}

void PythonQueue::barrier() {
  auto operation = std::make_unique<Operation>();
  operation->result = py::none();
  run(std::move(operation));
}

bool PythonQueue::poll(int64_t handle) { return queue_.poll(find(handle)->second->request); }

py::object PythonQueue::wait(int64_t handle) {
  // Taken out of the table, so that no other thread can free it while this one lacks the GIL.
  auto entry = pending_.extract(find(handle));
  try {
    wait_interruptibly(entry.mapped()->request);
  } catch (const py::error_already_set&) {
    pending_.insert(std::move(entry));
    throw;
  }
  return result_of(*entry.mapped());
}

void PythonQueue::leave() {
  queue_.leave();
  // Freeing a tensor can run Python code, which must find the tables already empty.
  const auto pending = std::exchange(pending_, {});
  const auto abandoned = std::exchange(abandoned_, {});
}

std::unique_ptr<PythonQueue::Operation> PythonQueue::describe(Kind kind, py::handle input,
                                                              py::handle output, const Call& call) {
  auto operation = std::make_unique<Operation>();
  Request& request = operation->request;
  Signature& signature = request.signature;
  signature.kind = kind;
  if (!call.name.is_none()) {
    request.name = text_of(call.name);
  }
  if (!call.alias.is_none()) {
    signature.alias.assign(text_of(call.alias));
  }

  TensorView source = view_tensor(input, output.is(input));
  signature.dtype = source.dtype;
  request.input = source.data;
  request.bytes = source.bytes;
  if (kind == Kind::kAllgather) {
    // A scalar counts as one row.
    request.rows = source.shape.empty() ? 1 : static_cast<size_t>(source.shape.front());
    source.shape = source.shape.subspan(source.shape.empty() ? 0 : 1);
    signature.shape.append(Shape::kAny);
  }
  for (const int64_t extent : source.shape) {
    signature.shape.append(extent);
  }
  operation->input_owner = std::move(source.owner);

  if (output.is(input)) {
    request.output = source.data;
  } else if (kind != Kind::kAllgather) {
    TensorView target = view_tensor(output, true);
    if (target.bytes != request.bytes || target.dtype != signature.dtype) {
      throw std::invalid_argument("the output differs from the input in size or dtype");
    }
    request.output = target.data;
    operation->output_owner = std::move(target.owner);
  }
  operation->result = py::reinterpret_borrow<py::object>(output);
  if (!call.finish.is_none()) {
    operation->finish = py::reinterpret_borrow<py::object>(call.finish);
  }
  return operation;
}

py::object PythonQueue::result_of(Operation& operation) {
  Request& request = operation.request;
  request.throw_if_failed();
  if (request.signature.kind == Kind::kAllgather) {
    operation.result =
        py::cast(Gathered{.block = std::move(request.gathered), .rows = request.gathered_rows});
  }
  return operation.finish ? operation.finish(operation.result) : operation.result;
}

py::object PythonQueue::start(std::unique_ptr<Operation> operation, bool blocking) {
  if (blocking) {
    return run(std::move(operation));
  }
  queue_.submit(operation->request);
  const int64_t handle = next_handle();
  pending_.emplace(handle, std::move(operation));
  return py::int_(handle);
}

py::object PythonQueue::run(std::unique_ptr<Operation> operation) {
  {
    const py::gil_scoped_release released;
    queue_.submit_and_wait(operation->request, next_signal_check());
  }
  try {
    wait_interruptibly(operation->request);
  } catch (const py::error_already_set&) {
    if (!queue_.withdraw(operation->request)) {
      std::erase_if(abandoned_, [](const auto& earlier) { return earlier->request.finished(); });
      abandoned_.push_back(std::move(operation));
    }
    throw;
  }
  return result_of(*operation);
}

void PythonQueue::wait_interruptibly(const Request& request) {
  while (!request.finished()) {
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
    const py::gil_scoped_release released;
    queue_.wait(request, next_signal_check());
  }
}

PythonQueue::Operations::iterator PythonQueue::find(int64_t handle) {
  const auto entry = pending_.find(handle);
  if (entry == pending_.end()) {
    throw std::invalid_argument("handle " + std::to_string(handle) +
                                " is unknown, or has been synchronized already");
  }
  return entry;
}

}  // namespace shoal
