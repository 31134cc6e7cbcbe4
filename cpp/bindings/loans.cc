#include "queue/loans.h"

#include <pybind11/stl.h>

#include <optional>
#include <span>
#include <utility>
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
  if (const auto* deal = std::get_if<Deal>(&*next)) {
    return py::cast(*deal);
  }
  const auto* opening = std::get_if<Loans::Opening>(&*next);
  return opening != nullptr ? writable_view(*opening) : py::cast(std::get<Loans::Loan>(*next));
}

// For what does not reduce, this copies the one source.
template <typename Lent>
void combine_lent(Loans& loans, const Lent& lent, const std::vector<py::handle>& sources,
                  py::handle output) {
  const Operands operands(sources, output);
  const py::gil_scoped_release released;
  loans.combine(reduces(lent.signature.kind) ? lent.signature : Signature{}, operands.sources,
                operands.output.data, operands.output.bytes);
}

}  // namespace

void bind_loans(const py::module_& module) {
  py::class_<Loans::Loan>(module, "Loan")
      .def("input", [](const Loans::Loan& loan) { return writable_view(loan.input); })
      .def("output", [](const Loans::Loan& loan) { return writable_view(loan.output); })
      .def_property_readonly("root",
                             [](const Loans::Loan& loan) {
                               return loan.signature.kind == Kind::kBroadcast
                                          ? std::optional(loan.signature.root)
                                          : std::nullopt;
                             })
      .def_readonly("openers", &Loans::Loan::openers);

  py::class_<Deal>(module, "DealLoan")
      .def("parts",
           [](const Deal& deal) {
             py::list views;
             for (const auto part : deal.parts) {
               views.append(writable_view(part));
             }
             return views;
           })
      .def("output",
           [](const Deal& deal) -> py::object {
             return deal.output ? py::object(writable_view(*deal.output)) : py::none();
           })
      .def_readonly("rows", &Deal::rows)
      .def_property_readonly(
          "fingerprint",
          [](const Deal& deal) { return static_cast<int64_t>(deal.signature.digest()); })
      .def_property_readonly("reduces",
                             [](const Deal& deal) { return reduces(deal.signature.kind); });

  py::class_<Loans>(module, "Loans")
      .def("allow_openings", &Loans::allow_openings)
      .def("take", take_next)
      .def("accept_deal",
           [](Loans& loans, size_t bytes, std::vector<size_t> rows) {
             return writable_view(loans.accept_deal(bytes, std::move(rows)));
           })
      .def("combine", combine_lent<Loans::Loan>)
      .def("combine", combine_lent<Deal>)
      .def("give_back", &Loans::give_back)
      .def("close", &Loans::close)
      .def("recall", &Loans::recall, py::call_guard<py::gil_scoped_release>());
}

}  // namespace shoal
