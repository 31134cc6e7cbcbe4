// Lets a program that XLA has compiled hand its own buffers to a Python function.

#include <pybind11/pybind11.h>
#include <sys/mman.h>
#include <unistd.h>

#include <exception>
#include <memory>
#include <string>

#include "bindings/parts.h"
#include "bindings/xla_ffi.h"

namespace py = pybind11;

namespace shoal {
namespace {

// Never released, since XLA keeps the handler until the process ends.
py::handle xla_targets;

py::list memory_of(const xla::Buffers& buffers, const py::tuple& sizes) {
  py::list views;
  for (size_t index = 0; index < sizes.size(); ++index) {
    static std::byte nothing;
    void* data = buffers.each[index]->data;
    views.append(py::memoryview::from_memory(data == nullptr ? &nothing : data,
                                             sizes[index].cast<py::ssize_t>()));
  }
  return views;
}

// malloc often maps a large block anew, and faulting in its pages one by one would take several
// times as long as the collective.
void ask_for_huge_pages(const xla::Buffers& buffers, const py::tuple& sizes) {
  constexpr size_t kWorthHugePages = 8 * kMiB;
  const auto page = static_cast<size_t>(getpagesize());
  for (size_t index = 0; index < sizes.size(); ++index) {
    void* start = buffers.each[index]->data;
    if (auto bytes = sizes[index].cast<size_t>();
        bytes >= kWorthHugePages && std::align(page, page, start, bytes) != nullptr) {
      madvise(start, bytes / page * page, MADV_HUGEPAGE);
    }
  }
}

// The call's one attribute is the number of its target: a function, and the sizes in bytes of the
// inputs and outputs that it takes. Any further buffer is a token.
void run_xla_call(const xla::CallFrame& frame) {
  const auto* attribute = static_cast<const xla::Scalar*>(frame.attributes.each[0]);
  const py::tuple target = xla_targets[py::int_(*static_cast<const int64_t*>(attribute->value))];
  ask_for_huge_pages(frame.outputs, target[2]);
  target[0](memory_of(frame.inputs, target[1]), memory_of(frame.outputs, target[2]));
}

void* handle_xla_call(const xla::CallFrame* frame) {
  if (const xla::Extension* asked = frame->head.extension;
      asked != nullptr && asked->type == xla::Extension::kAsksForMetadata) {
    asked->metadata->version = {
        .head = {sizeof(xla::Version), nullptr}, .major_version = 0, .minor_version = 1};
    asked->metadata->traits = 0;
    return nullptr;
  }
  std::string message;
  {
    const py::gil_scoped_acquire gil;
    try {
      run_xla_call(*frame);
      return nullptr;
    } catch (const py::error_already_set& error) {
      message = py::str("{}: {}").format(error.type().attr("__name__"), error.value());
    } catch (const std::exception& error) {
      message = error.what();
    }
  }
  xla::NewError error{.head = {sizeof(xla::NewError), nullptr},
                      .message = message.c_str(),
                      .code = xla::NewError::kAborted};
  return frame->api->create_error(&error);
}

}  // namespace

void bind_xla_handler(py::module_& module) {
  module.def("xla_handler", [](const py::list& targets) {
    xla_targets = targets.inc_ref();
    return py::capsule(reinterpret_cast<void*>(&handle_xla_call));
  });
}

}  // namespace shoal
