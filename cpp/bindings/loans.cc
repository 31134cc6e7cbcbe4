#include "queue/loans.h"

#include <pybind11/stl.h>

#include <optional>
#include <vector>

#include "bindings/parts.h"
#include "bindings/tensor_view.h"

namespace py = pybind11;

namespace shoal {
namespace {

// What the engine needs of a lent request, which may be recalled while it still holds this.
struct Loan {
  Loans* loans;
  Signature signature;
  const std::byte* input;
  std::byte* output;
  size_t bytes;
};

std::optional<Loan> take_loan(Loans& loans, bool waits) {
  std::optional<Loan> loan;
  loans.take(waits, [&](const Request& request) {
    loan = Loan{&loans, request.signature, request.input, request.output, request.bytes};
  });
  return loan;
}

py::memoryview bytes_at(const std::byte* data, size_t count) {
  // torch takes only memory that it may write to.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  return py::memoryview::from_memory(const_cast<std::byte*>(data), static_cast<py::ssize_t>(count));
}

}  // namespace

void bind_loans(py::module_& module) {
  using Released = py::call_guard<py::gil_scoped_release>;

  py::class_<Loan>(module, "Loan")
      .def("input", [](const Loan& loan) { return bytes_at(loan.input, loan.bytes); })
      .def("output", [](const Loan& loan) { return bytes_at(loan.output, loan.bytes); })
      .def("combine",
           [](const Loan& loan, const std::vector<py::handle>& sources, py::handle output) {
             const Operands operands(sources, output);
             const py::gil_scoped_release released;
             loan.loans->combine(loan.signature, operands.sources, operands.output.data,
                                 operands.output.bytes);
           });

  py::class_<Loans>(module, "Loans")
      .def("take", take_loan, Released())
      .def("give_back", &Loans::give_back)
      .def("close", &Loans::close)
      .def("recall", &Loans::recall, Released());
}

}  // namespace shoal
