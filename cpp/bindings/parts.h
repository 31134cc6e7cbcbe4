#pragma once

#include <pybind11/pybind11.h>

#include "base/bytes.h"

// The parts of the module that have files of their own.

namespace shoal {

void bind_codecs(pybind11::module_& module);
void bind_express(const pybind11::module_& module);
void bind_gateway(pybind11::module_& module);
void bind_gloo_threads(pybind11::module_& module);
void bind_daemon_endpoint(const pybind11::module_& module);
void bind_loans(const pybind11::module_& module);
void bind_relay(pybind11::module_& module);
void bind_tables(pybind11::module_& module);
void bind_timeline(pybind11::module_& module);
void bind_windows(pybind11::module_& module);
void bind_xla_handler(pybind11::module_& module);

inline pybind11::bytes key_bytes(const Digest& key) {
  return {reinterpret_cast<const char*>(&key), sizeof key};
}

}  // namespace shoal
