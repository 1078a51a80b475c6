#include "planning/tree_heuristics.h"

#include <algorithm>

namespace allsum::planning {
namespace {

constexpr double kDetour = 0.25;  // What passing a switch costs, in levels.

// Returns the greatest depth of each vertex that leaves room for a breadth-first tree. A switch is
// as deep as the host that feeds it.
Ints deepest_places(const Graph& graph, const ArcPrices& arc_prices, int root, int limit) {
  Ints deepest(graph.size, limit);
  if (limit >= graph.hosts - 1) return deepest;
  Ints depth(graph.size, -1), via(graph.size), order, level = {root}, next;
  depth[root] = 0;
  for (; !level.empty(); level.swap(next), next.clear()) {
    for (std::size_t index = 0; index < level.size(); ++index) {
      const int vertex = level[index];
      order.push_back(vertex);
      for (const auto [arc, head] : graph.out[vertex]) {
        const bool host = graph.is_host(head);
        if (depth[head] < 0) {
          depth[head] = depth[vertex] + host, via[head] = arc;
          (host ? next : level).push_back(head);
        } else if (host && depth[head] > depth[vertex] && arc_prices[arc] < arc_prices[via[head]]) {
          via[head] = arc;
        }
      }
    }
  }
  for (std::size_t index = order.size() - 1; index > 0; --index) {
    const int vertex = order[index], above = graph.tails[via[vertex]];
    deepest[above] = std::min(deepest[above], deepest[vertex] - graph.is_host(vertex));
  }
  return deepest;
}

class Growth {
 public:
  Growth(const Graph& graph, const ArcPrices& arc_prices, int root, DepthRule rule, bool symmetric)
      : graph_(graph),
        prices_(arc_prices),
        bias_(rule.bias),
        deepest_(deepest_places(graph, arc_prices, root, rule.limit)),
        labels_(graph.size),
        cheapest_in_(graph.hosts) {
    // With one-way prices the host with the least to gain by waiting goes next.
    for (int host = 0; host < graph.hosts && !symmetric; ++host) {
      cheapest_in_[host] = kInfinity;
      for (const Step step : graph.in[host])
        cheapest_in_[host] = std::min(cheapest_in_[host], arc_prices[step.arc]);
    }
    tree_.root = root;
    tree_.arcs.reserve(graph.hosts);
    segments_.reserve(2 * graph.size);
  }

  Tree run() {
    join(tree_.root);
    while (!hosts_.empty()) {
      const int host = hosts_.top().second;
      hosts_.pop();
      if (labels_[host].cost != kJoined) join(host);
    }
    return std::move(tree_);
  }

 private:
  static constexpr double kJoined = -1;

  struct Label {
    double cost = kInfinity;
    int depth = 0;
    int segment = -1;
  };
  // An arc, and the segment that leads to it from a host. A label may change; a segment does not.
  struct Segment {
    int arc, before;
  };

  void join(int host) {
    Label& label = labels_[host];
    const auto start = std::ssize(tree_.arcs);
    for (int segment = label.segment; segment >= 0; segment = segments_[segment].before) {
      tree_.arcs.push_back(segments_[segment].arc);
    }
    std::reverse(tree_.arcs.begin() + start, tree_.arcs.end());
    tree_.depth = std::max(tree_.depth, label.depth);
    label.cost = kJoined;
    offer(host, {bias_ * label.depth, label.depth, -1});
    while (!switches_.empty()) {
      const auto [cost, vertex] = switches_.top();
      switches_.pop();
      if (cost == labels_[vertex].cost) offer(vertex, labels_[vertex]);
    }
  }

  void offer(int vertex, Label from) {
    for (const auto [arc, head] : graph_.out[vertex]) {
      const bool host = graph_.is_host(head);
      const double cost = from.cost + prices_[arc] + (host ? 0 : kDetour * bias_);
      if (cost >= labels_[head].cost || from.depth + host > deepest_[head]) continue;
      labels_[head] = {cost, from.depth + host, static_cast<int>(segments_.size())};
      segments_.push_back({arc, from.segment});
      (host ? hosts_ : switches_).emplace(host ? cost - cheapest_in_[head] : cost, head);
    }
  }

  const Graph& graph_;
  const ArcPrices& prices_;
  const double bias_;
  const Ints deepest_;
  std::vector<Label> labels_;
  Floats cheapest_in_;
  std::vector<Segment> segments_;
  MinHeap<std::pair<double, int>> hosts_, switches_;
  Tree tree_;
};

// Returns the hosts, parents first: depth first in a random order, or the tallest first.
Ints random_turns(const TreeIndex& nodes, Random& random) {
  Ints hosts = nodes.order;
  random.shuffle(hosts);
  const bool by_height = random.uniform() < 0.3;
  Ints first(hosts.size(), -1), next(hosts.size()), turns;
  turns.reserve(hosts.size());
  for (const int host : hosts) {
    const int list = by_height ? nodes.height[host] : nodes.parent[host];
    if (list >= 0) next[host] = std::exchange(first[list], host);
  }
  if (by_height) {
    for (int height = nodes.height[nodes.order[0]]; height >= 0; --height) {
      for (int host = first[height]; host >= 0; host = next[host]) turns.push_back(host);
    }
    return turns;
  }
  for (hosts = {nodes.order[0]}; !hosts.empty();) {
    turns.push_back(hosts.back());
    hosts.pop_back();
    for (int child = first[turns.back()]; child >= 0; child = next[child]) hosts.push_back(child);
  }
  return turns;
}

class Attachment {
 public:
  Attachment(const Graph& graph, ArcPrices& arc_prices, DepthRule rule, Random& random,
             double& work)
      : graph_(graph),
        prices_(arc_prices),
        rule_(rule),
        random_(random),
        work_(work),
        depth_(graph.hosts, kWaiting),
        switches_(graph.size - graph.hosts) {}

  void join(int host, int depth) {
    depth_[host] = depth;
    for (const auto [arc, head] : graph_.out[host]) {
      if (graph_.is_host(head) || depth >= rule_.limit) break;
      auto& feeds = at(head).feeds;
      feeds.emplace_back(cost_from(arc), arc);
      std::ranges::push_heap(feeds, std::greater<>());
    }
  }

  // Appends to `tree` the cheapest edge found for `host`, which may sink to `deepest`. The search
  // takes in the switches of `old` and those next to the host, and then `reach` more arcs.
  void attach(Tree& tree, int host, int deepest, std::span<const int> old, int reach) {
    host_ = host, deepest_ = deepest, best_cost_ = kInfinity;
    double cost = 0;
    for (std::size_t index = old.size() - 1; index > 0; --index) {
      cost = follow(old[index], cost);
    }
    consider(best_arc_ = old[0], cost);
    for (const auto [arc, tail] : graph_.in[host]) {
      graph_.is_host(tail) ? consider(arc, 0) : void(follow(arc, 0));
    }
    search(reach);
    const std::size_t start = tree.arcs.size();
    tree.arcs.push_back(best_arc_);
    for (int head; (head = graph_.heads[tree.arcs.back()]) != host;) {
      tree.arcs.push_back(at(head).onward);
    }
    if (graph_.switched()) prices_.use(std::span(tree.arcs).subspan(start), 1);
    join(host, depth_[graph_.tails[best_arc_]] + 1);
    tree.depth = std::max(tree.depth, depth_[host]);
  }

 private:
  static constexpr int kWaiting = std::numeric_limits<int>::max();
  static constexpr std::size_t kFeedsTried = 7;

  struct Switch {
    std::vector<std::pair<double, int>> feeds;  // A heap of the arcs from hosts that have joined.
    int searched_for = -1, onward = -1;
    double cost = 0;  // Of the way onward to the host.
  };

  Switch& at(int vertex) { return switches_[vertex - graph_.hosts]; }
  double cost_from(int arc) const { return prices_[arc] + rule_.bias * depth_[graph_.tails[arc]]; }

  void consider(int arc, double onward_cost) {
    if (depth_[graph_.tails[arc]] >= deepest_) return;
    const double cost = cost_from(arc) + onward_cost;
    if (cost < best_cost_) best_cost_ = cost, best_arc_ = arc;
  }

  double follow(int arc, double onward_cost) {
    const double cost = onward_cost + prices_[arc] + kDetour * rule_.bias;
    Switch& tail = at(graph_.tails[arc]);
    if (cost < best_cost_ && (tail.searched_for != host_ || cost < tail.cost)) {
      tail.searched_for = host_, tail.onward = arc, tail.cost = cost;
      queue_.emplace_back(cost, graph_.tails[arc]);
      std::ranges::push_heap(queue_, std::greater<>());
    }
    return cost;
  }

  void search(int reach) {
    while (!queue_.empty() && queue_.front().first < best_cost_) {
      std::ranges::pop_heap(queue_, std::greater<>());
      const auto [cost, vertex] = queue_.back();
      queue_.pop_back();
      if (cost > at(vertex).cost) continue;
      auto& feeds = at(vertex).feeds;
      while (!feeds.empty() && feeds.front().first < cost_from(feeds.front().second)) {
        std::ranges::pop_heap(feeds, std::greater<>());
        feeds.back().first = cost_from(feeds.back().second);
        std::ranges::push_heap(feeds, std::greater<>());
      }
      for (std::size_t index = 0; index < std::min(feeds.size(), kFeedsTried); ++index) {
        consider(feeds[index].second, cost);
      }
      work_ += 60;
      if (reach > 0) reach -= follow_some(graph_.in[vertex], cost, reach);
    }
    queue_.clear();
  }

  // Follows up to `most` of the arcs that come from switches, and returns how many. If there are
  // more, it starts anywhere: else the hosts behind the later ones would never become parents.
  int follow_some(std::span<const Step> steps, double cost, int most) {
    const auto from_switch = [&](Step step) { return !graph_.is_host(step.vertex); };
    const int count = std::ranges::partition_point(steps, from_switch) - steps.begin();
    const int taken = std::min(count, most);
    int index = taken < count ? random_.below(count) : 0;
    for (int left = taken; left > 0; --left) {
      follow(steps[index].arc, cost);
      if (++index == count) index = 0;
    }
    work_ += 5.0 * taken;
    return taken;
  }

  const Graph& graph_;
  ArcPrices& prices_;
  const DepthRule rule_;
  Random& random_;
  double& work_;
  Ints depth_;
  std::vector<Switch> switches_;
  // The search for one host.
  int host_ = -1, deepest_ = 0, best_arc_ = -1;
  double best_cost_ = 0;
  std::vector<std::pair<double, int>> queue_;
};

}  // namespace

Tree grow(const Graph& graph, const ArcPrices& arc_prices, int root, DepthRule rule,
          bool symmetric) {
  return Growth(graph, arc_prices, root, rule, symmetric).run();
}

Tree reattach(const Graph& graph, ArcPrices& arc_prices, const Tree& tree, DepthRule rule,
              bool reorder, Random& random, double& work) {
  constexpr int kReach = 256;
  const TreeIndex nodes(graph, tree);
  Attachment attachment(graph, arc_prices, rule, random, work);
  Tree result{.root = tree.root, .depth = 0, .arcs = {}};
  result.arcs.reserve(tree.arcs.size());
  attachment.join(tree.root, 0);
  for (const int host : reorder ? random_turns(nodes, random) : nodes.order) {
    if (host == tree.root) continue;
    // An edge within one switch is seldom beaten by a far one.
    const bool far = nodes.edge[host].size() > 2 || (graph.switched() && random.below(8) == 0);
    attachment.attach(result, host, rule.limit - nodes.height[host], nodes.edge[host],
                      far ? kReach : 0);
  }
  if (graph.switched()) arc_prices.use(result.arcs, -1);
  return result;
}

Tree centred(const Graph& graph, const Ints& opposite, Tree tree) {
  const TreeIndex nodes(graph, tree);
  Ints tallest(graph.hosts, -1), second(graph.hosts);  // A child, and the height by any other.
  for (const int host : nodes.order) {
    const int above = nodes.parent[host], height = nodes.height[host] + 1;
    if (above < 0) continue;
    if (height == nodes.height[above] && tallest[above] < 0) {
      tallest[above] = host;
    } else {
      second[above] = std::max(second[above], height);
    }
  }
  int root = tree.root, upward = 0;
  while (std::max(upward, second[root]) + 1 < nodes.height[root]) {
    upward = std::max(upward, second[root]) + 1;
    root = tallest[root];
  }
  if (root == tree.root) return tree;
  Tree result{.root = root, .depth = std::max(upward, nodes.height[root]), .arcs = {}};
  result.arcs.reserve(tree.arcs.size());
  std::vector<bool> turned(graph.hosts);
  for (int host = root; host != tree.root; host = nodes.parent[host]) {
    turned[host] = true;
    for (std::size_t left = nodes.edge[host].size(); left > 0; --left) {
      result.arcs.push_back(opposite[nodes.edge[host][left - 1]]);
    }
  }
  for (const int host : nodes.order) {
    if (turned[host]) continue;
    for (const int arc : nodes.edge[host]) result.arcs.push_back(arc);
  }
  return result;
}

}  // namespace allsum::planning
