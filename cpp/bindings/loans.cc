#include "queue/loans.h"

#include <pybind11/stl.h>

#include <span>
#include <variant>
#include <vector>

#include "bindings/parts.h"
#include "bindings/tensor_view.h"

namespace py = pybind11;

namespace shoal {
namespace {

// It is writable, since torch takes no other.
py::memoryview writable_view(std::span<const std::byte> bytes) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  auto* data = const_cast<std::byte*>(bytes.data());
  return py::memoryview::from_memory(data, static_cast<py::ssize_t>(bytes.size()));
}

py::object take_next(Loans& loans, bool waits) {
  const auto next = [&] {
    const py::gil_scoped_release released;
    return loans.take(waits);
  }();
  if (!next) {
    return py::none();
  }
  const auto* opening = std::get_if<Loans::Opening>(&*next);
  return opening != nullptr ? writable_view(*opening) : py::cast(std::get<Loans::Loan>(*next));
}

void combine_lent(Loans& loans, const Loans::Loan& loan, const std::vector<py::handle>& sources,
                  py::handle output) {
  const Operands operands(sources, output);
  const py::gil_scoped_release released;
  loans.combine(loan.signature, operands.sources, operands.output.data, operands.output.bytes);
}

}  // namespace

void bind_loans(const py::module_& module) {
  py::class_<Loans::Loan>(module, "Loan")
      .def("input", [](const Loans::Loan& loan) { return writable_view(loan.input); })
      .def("output", [](const Loans::Loan& loan) { return writable_view(loan.output); })
      .def_readonly("openers", &Loans::Loan::openers);

  py::class_<Loans>(module, "Loans")
      .def("allow_openings", &Loans::allow_openings)
      .def("take", take_next)
      .def("combine", combine_lent)
      .def("give_back", &Loans::give_back)
      .def("close", &Loans::close)
      .def("recall", &Loans::recall, py::call_guard<py::gil_scoped_release>());
}

}  // namespace shoal
