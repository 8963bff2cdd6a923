#include "emit/cutlass/nesting.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

namespace epifuse::evt {
namespace {

class Nester {
 public:
  explicit Nester(std::span<const Visitor> visitors) : visitors_(visitors) {
    std::vector<int> parents(visitors.size());
    for (const Visitor& visitor : visitors) {
      for (const int child : visitor.children) ++parents[child];
    }
    std::vector<bool> is_inside_tree(visitors.size());
    for (const Visitor& visitor : visitors) {
      is_tree_.push_back(std::ranges::all_of(visitor.children, [&](int x) { return parents[x] == 1 && is_tree_[x]; }));
      for (const int child : visitor.children) is_inside_tree[child] = is_tree_.back();
    }
    needs_filler_ = std::ranges::count(is_inside_tree, false) == 2;
    int slot = needs_filler_ ? 1 : 0;
    for (int id = 0; id < std::ssize(visitors); ++id) {
      if (!is_inside_tree[id]) slots_.emplace(id, slot++);
    }
  }

  [[nodiscard]] Nesting nest() const {
    std::string types;
    for (int id = 0; id < std::ssize(visitors_); ++id) types += aliases(id);
    if (slots_.size() == 1) {
      const int root = slots_.begin()->first;
      return {types + fmt::format("using Root = {};\n", whole_alias(root)), children_then_self(root, 1)};
    }
    std::string arguments = "{\n";
    if (needs_filler_) {
      types += "using Filler = fusion::Sm90AccFetch;  // unused: a topological visitor needs three nodes\n";
      arguments += "    {},  // Filler\n";
    }
    for (const auto& [id, slot] : slots_) arguments += entry(id, 2);
    return {types + topological_alias(), arguments + "  }"};
  }

 private:
  [[nodiscard]] bool is_subtree(int id) const { return is_tree_[id] && !visitors_[id].children.empty(); }

  [[nodiscard]] std::string own_alias(int id) const { return fmt::format("{}{}", visitors_[id].label, id); }

  /// Of the tree below a visitor, or of the visitor alone if its children come by edges.
  [[nodiscard]] std::string whole_alias(int id) const {
    return is_subtree(id) ? fmt::format("Tree{}", id) : own_alias(id);
  }

  [[nodiscard]] std::string aliases(int id) const {
    const Visitor& visitor = visitors_[id];
    std::string text = fmt::format("using {} = {};{}\n", own_alias(id), visitor.type,
                                   visitor.name.empty() ? "" : "  // " + visitor.name);
    if (!is_subtree(id)) return text;
    std::vector<std::string> parts = {own_alias(id)};
    for (const int child : visitor.children) parts.push_back(whole_alias(child));
    return text + fmt::format("using {} = fusion::Sm90EVT<{}>;\n", whole_alias(id), fmt::join(parts, ", "));
  }

  [[nodiscard]] std::string topological_alias() const {
    std::string edges;
    std::vector<std::string> nodes;
    if (needs_filler_) {
      edges = "        cute::seq<>,  // 0: Filler\n";
      nodes.emplace_back("Filler");
    }
    for (const auto& [id, slot] : slots_) {
      std::vector<int> sources;
      if (!is_tree_[id]) {
        for (const int child : visitors_[id].children) sources.push_back(slots_.at(child));
      }
      const bool is_last = id == slots_.rbegin()->first;
      edges += fmt::format("        cute::seq<{}>{}  // {}: {}\n", fmt::join(sources, ", "), is_last ? ">," : ",", slot,
                           whole_alias(id));
      nodes.push_back(whole_alias(id));
    }
    return fmt::format("using Root = fusion::Sm90TopologicalVisitor<float,\n    cute::tuple<\n{}    {}>;\n", edges,
                       fmt::join(nodes, ",\n    "));
  }

  /// A tree's type names its root first, but its arguments have the root's last.
  [[nodiscard]] std::string children_then_self(int id, std::size_t depth) const {
    std::string text = fmt::format("{{  // {}\n", whole_alias(id));
    for (const int child : visitors_[id].children) text += entry(child, depth + 1);
    return text + own_entry(id, depth + 1) + std::string(2 * depth, ' ') + "}";
  }

  [[nodiscard]] std::string entry(int id, std::size_t depth) const {
    return is_subtree(id) ? std::string(2 * depth, ' ') + children_then_self(id, depth) + ",\n" : own_entry(id, depth);
  }

  [[nodiscard]] std::string own_entry(int id, std::size_t depth) const {
    return fmt::format("{}{},  // {}\n", std::string(2 * depth, ' '), visitors_[id].arguments, own_alias(id));
  }

  std::span<const Visitor> visitors_;
  /// Whether nothing below a visitor is shared.
  std::vector<bool> is_tree_;
  /// The place in the topological order of each visitor that no tree holds.
  std::map<int, int> slots_;
  /// Sm90TopologicalVisitor keeps all results but the last in a tuple, and does not compile if that has one element.
  bool needs_filler_ = false;
};

}  // namespace

Nesting nest(std::span<const Visitor> visitors) { return Nester(visitors).nest(); }

}  // namespace epifuse::evt
