#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "p2p/round.h"

namespace shoal {

// Reads a plugin's list of rounds. What must outlive them is added to `owners`.
std::vector<Round> read_rounds(pybind11::handle rounds, std::vector<pybind11::object>& owners);

}  // namespace shoal
