#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>

namespace shoal {

// What one rank says about a message: that it sends it (1), or that it expects it (-1).
struct Edge {
  int32_t source;
  int32_t destination;
  int32_t claim;
};

// Describes the first message of which only one end knows.
inline std::optional<std::string> find_unpaired_edge(std::span<const Edge> edges) {
  std::map<std::pair<int, int>, int> balance;
  for (const Edge& edge : edges) {
    balance[{edge.source, edge.destination}] += edge.claim;
  }
  const auto unpaired = std::ranges::find_if(balance, [](const auto& e) { return e.second != 0; });
  if (unpaired == balance.end()) {
    return std::nullopt;
  }
  const std::string source = "rank " + std::to_string(unpaired->first.first);
  const std::string destination = "rank " + std::to_string(unpaired->first.second);
  return unpaired->second > 0 ? source + " sends to " + destination + ", which does not expect it"
                              : destination + " expects " + source + ", which does not send to it";
}

}  // namespace shoal
