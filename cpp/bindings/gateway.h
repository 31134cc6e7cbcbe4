#pragma once

#include <pybind11/pybind11.h>

#include "base/bytes.h"

namespace shoal {

inline pybind11::bytes key_bytes(const Digest& key) {
  return {reinterpret_cast<const char*>(&key), sizeof key};
}

// What the daemon and the engines use to move data between nodes.
void bind_gateway(pybind11::module_& module);

}  // namespace shoal
