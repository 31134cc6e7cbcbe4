#pragma once

#include <algorithm>
#include <vector>

namespace shoal {

// One node's place in the tree along which the nodes agree. Node 0 is the root. Each subtree has
// consecutive nodes, its own root first, so data that is joined on the way up stays in rank order.
struct TreePlace {
  // More make the tree flatter, and its inner nodes busier.
  static constexpr int kMostChildren = 4;

  int parent = -1;
  std::vector<int> children;

  static TreePlace of(int node, int nodes) {
    TreePlace place;
    for (int root = 0, end = nodes;;) {
      const int below = end - root - 1;
      const int count = std::min(below, kMostChildren);
      place.children.clear();
      for (int child = 0; child < count; ++child) {
        place.children.push_back(root + 1 + (below * child / count));
      }
      if (root == node) {
        return place;
      }
      const auto next = std::ranges::upper_bound(place.children, node);
      place.parent = root;
      root = *(next - 1);
      end = next == place.children.end() ? end : *next;
    }
  }
};

}  // namespace shoal
