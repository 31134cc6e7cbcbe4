// When a connection breaks between a read and the write that answers it, Gloo throws on a thread of
// its own, where nothing catches it. That would abort a healthy process, and with it the state.
// Such a thread cannot go on, so it sleeps for good, and its generation is given up.

#include <cxxabi.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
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

// New threads inherit a blocked signal, so one marks those of Shoal's groups among the script's.
int marking_signal() { return SIGRTMAX - 1; }

bool is_marked() {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return sigismember(&blocked, marking_signal()) == 1;
}

[[noreturn]] void park_or_terminate() {
  const std::type_info* type = abi::__cxa_current_exception_type();
  // The mangled name of any class in that namespace begins so.
  if (type != nullptr && std::string_view(type->name()).starts_with("N4gloo") && is_marked()) {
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

// For the calling thread, and those that it starts.
void contain_gloo_exceptions() {
  sigset_t mark;
  sigemptyset(&mark);
  sigaddset(&mark, marking_signal());
  sigaddset(&mark, SIGPIPE);  // Gloo writes to broken sockets, and a script may not ignore that.
  pthread_sigmask(SIG_BLOCK, &mark, nullptr);
  if (std::get_terminate() != park_or_terminate) {
    containment().earlier = std::set_terminate(park_or_terminate);
  }
}

}  // namespace

void bind_gloo_threads(pybind11::module_& module) {
  module.def("contain_gloo_exceptions", contain_gloo_exceptions);
  module.def("contained_gloo_exceptions", [] { return containment().threads.load(); });
}

}  // namespace shoal
