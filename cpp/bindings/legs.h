#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "post/leg.h"

namespace shoal {

// Reads a list of `shoal._common.post.Leg`. What must outlive them is added to `owners`.
std::vector<Leg> read_legs(pybind11::handle legs, std::vector<pybind11::object>& owners);

}  // namespace shoal
