// When a connection breaks between a read and the write that answers it, Gloo throws on a thread of
// its own, where nothing catches it. That would abort a healthy daemon, and with it the commits.
// Such a thread cannot go on, so it sleeps for good, and its generation is given up.

#include <cxxabi.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <string_view>
#include <typeinfo>

#include "bindings/parts.h"

namespace shoal {
namespace {

struct Containment {
  std::terminate_handler earlier = nullptr;
  std::atomic<int> threads = 0;
};

Containment& containment() {
  static Containment state;
  return state;
}

[[noreturn]] void park_or_terminate() {
  const std::type_info* type = abi::__cxa_current_exception_type();
  // The mangled name of any class in that namespace begins so.
  if (type != nullptr && std::string_view(type->name()).starts_with("N4gloo")) {
    ++containment().threads;
    while (true) {
      pause();
    }
  }
  if (const std::terminate_handler earlier = containment().earlier) {
    earlier();
  }
  std::abort();
}

}  // namespace

void bind_gloo_threads(pybind11::module_& module) {
  module.def("contain_gloo_exceptions", [] {
    if (std::get_terminate() != park_or_terminate) {
      containment().earlier = std::set_terminate(park_or_terminate);
    }
  });
  module.def("contained_gloo_exceptions", [] { return containment().threads.load(); });
}

}  // namespace shoal
