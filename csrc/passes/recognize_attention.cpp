// Finds attention that a model has spelled out, and its gradient as autograd writes it. The scores
// and all that follows from them must have no other user, since none of them is stored any more.
#include <optional>

#include "ir/arithmetic.h"
#include "ir/shaping.h"
#include "passes/passes.h"
#include "passes/replace.h"

namespace lazuli::passes {
namespace {

using ir::DType;
using ir::Id;
using ir::kNone;
using ir::Node;
using ir::Op;
using ir::Value;

// What is done to an array of the scores' shape, by elementwise primitives, in order.
using Chain = Small<Id>;

struct Match {
  Id product = kNone;  // Of the queries and the keys.
  Chain scores;
  Id softmax = kNone;
  Chain weights;  // After the softmax.
  Id output = kNone;

  Id grad = kNone;  // The output's.
  Chain weight_grads, score_grads;
  std::array<Id, 3> grads{kNone, kNone, kNone};  // The products for the query, key and value.
  bool key_grad_is_transposed = false;
};

class Matcher {
 public:
  explicit Matcher(const ir::Graph& graph) : g(graph), users_(graph.size()) {
    for (Id id = 0; id < g.size(); ++id) {
      for (const Id operand : g[id].operands) users_[operand].push_back(id);
    }
    for (const ir::Output& output : g.outputs) users_[output.value].push_back(kNone);
  }

  std::optional<Match> around(Id weights) {
    m = {.softmax = weights};
    inside_ = {weights};
    if (!scores_back_from(g[weights].operands[0])) return {};
    const Id kept = follow(weights, m.weights, [&](Id node, Id x) { return is_factor(node, x); });
    m.output = user_of(kept, [&](Id user) { return is_product(user) && side(user, 0) == kept; });
    if (m.output == kNone || !has_one_mask(m.weights)) return {};
    inside_.push_back(kept);
    if (!is_closed() && !(gradient(kept) && is_closed())) return {};
    return m;
  }

  // Reshapes that only regroup the batches change nothing here.
  [[nodiscard]] Id plain(Id id) const {
    while (regroups(id)) id = g[id].operands[0];
    return id;
  }

  // The operand of a chain's node that is not the array which goes through it.
  [[nodiscard]] Id other_of(Id node) const { return g[node].operands[others_.at(node)]; }

  // The booleans that a factor is made of, if that is all that it is besides numbers.
  [[nodiscard]] Id mask_in(Id factor) const {
    const Node& node = g[factor];
    if (node.dtype == DType::Bool) return plain(factor);
    if (node.op == Op::Convert && g[node.operands[0]].dtype == DType::Bool)
      return plain(node.operands[0]);
    const bool scales = (node.op == Op::Mul || node.op == Op::Div) && is_number(node.operands[1]);
    return scales || regroups(factor) ? mask_in(node.operands[0]) : kNone;
  }

  // Made only of what is known before the run starts.
  [[nodiscard]] bool is_number(Id id, int depth = 0) const {
    constexpr int kDeepest = 4;
    const Node& node = g[id];
    if (node.op == Op::Constant || node.op == Op::Param) return true;
    return is_elementwise(node.op) && depth < kDeepest &&
           std::ranges::all_of(node.operands, [&](Id x) { return is_number(x, depth + 1); });
  }

 private:
  [[nodiscard]] bool regroups(Id id) const {
    if (g[id].op != Op::Reshape) return false;
    const Dims& from = g[g[id].operands[0]].shape;
    return from.size() >= 2 && g[id].rank() >= 2 &&
           std::equal(from.end() - 2, from.end(), g[id].shape.end() - 2);
  }

  [[nodiscard]] bool transposes(Id id) const {
    const int rank = g[id].rank();
    return g[id].op == Op::Permute &&
           g[id].attrs == joined(range(0, rank - 2), Dims{rank - 1, rank - 2});
  }

  [[nodiscard]] Id side(Id id, int i) const { return plain(g[id].operands[i]); }

  [[nodiscard]] bool is_product(Id id) const {
    const Node& node = g[id];
    return node.op == Op::Dot && node.attrs == Dims{node.rank() - 2, 1} &&
           g[node.operands[0]].rank() == node.rank() && g[node.operands[0]].dtype == node.dtype;
  }

  // Whether `view` is `x` with its last two dimensions swapped.
  [[nodiscard]] bool is_transposed(Id view, Id x) const {
    view = plain(view);
    x = plain(x);
    if (transposes(view) && side(view, 0) == x) return true;
    if (transposes(x) && side(x, 0) == view) return true;
    if (g[view].op != Op::Permute || g[x].op != Op::Permute) return false;
    Dims order = g[x].attrs;
    std::swap(order.end()[-2], order.back());
    return g[view].operands == g[x].operands && g[view].attrs == order;
  }

  // The users of a value and of its views, which are not users themselves.
  void collect_users(Id id, Small<Id>& found) const {
    for (const Id user : users_[id]) {
      if (user != kNone && (regroups(user) || transposes(user))) {
        collect_users(user, found);
      } else {
        found.push_back(user);
      }
    }
  }

  Id user_of(Id id, llvm::function_ref<bool(Id)> is_it) const {
    Small<Id> found;
    if (id != kNone) collect_users(id, found);
    const auto* user = std::ranges::find_if(found, [&](Id u) { return u != kNone && is_it(u); });
    return user != found.end() ? *user : kNone;
  }

  // Scaling comes first, and at most one selection.
  bool scores_back_from(Id scores, bool only_scales = false, bool has_selected = false) {
    constexpr size_t kLongestChain = 6;
    const Id id = plain(scores);
    const Node& node = g[id];
    if (is_product(id)) {
      m.product = id;
      inside_.push_back(id);
      return true;
    }
    if (m.scores.size() == kLongestChain) return false;
    const auto attempt = [&](int flows, int other, bool scales) {
      if (g[node.operands[flows]].shape != node.shape) return false;
      m.scores.insert(m.scores.begin(), id);
      if (!scores_back_from(node.operands[flows], scales, has_selected || node.op == Op::Select)) {
        m.scores.erase(m.scores.begin());
        return false;
      }
      others_[id] = other;
      inside_.push_back(id);
      return true;
    };
    const auto is_scalar = [&](int i) { return g[node.operands[i]].numel() == 1; };
    switch (node.op) {
      case Op::Mul:
        return (is_scalar(1) && attempt(0, 1, true)) || (is_scalar(0) && attempt(1, 0, true));
      case Op::Div: return is_scalar(1) && attempt(0, 1, true);
      case Op::Add: return !only_scales && (attempt(0, 1, false) || attempt(1, 0, false));
      case Op::Select:
        return !only_scales && !has_selected && (attempt(1, 2, false) || attempt(2, 1, false));
      default: return false;
    }
  }

  // Whether a node multiplies `x` by a number, or by a mask as dropout does.
  bool is_factor(Id node, Id x) {
    if (g[node].op != Op::Mul && g[node].op != Op::Div) return false;
    const int other = side(node, 0) == x ? 1 : 0;
    const Id factor = g[node].operands[other];
    if (side(node, 1 - other) != x || g[node].numel() != g[x].numel()) return false;
    others_[node] = other;
    return g[node].op == Op::Div ? other == 1 && is_number(factor)
                                 : is_number(factor) || mask_in(factor) != kNone;
  }

  // Returns the end of the chain of users that `goes_on` accepts.
  Id follow(Id x, Chain& chain, llvm::function_ref<bool(Id node, Id x)> goes_on) {
    for (;;) {
      const Id next = user_of(x, [&](Id user) { return goes_on(user, x); });
      if (next == kNone) return x;
      chain.push_back(x = next);
      inside_.push_back(next);
    }
  }

  [[nodiscard]] Small<Id> masks_in(const Chain& chain) const {
    Small<Id> masks;
    for (const Id node : chain) {
      if (!is_number(other_of(node))) masks.push_back(mask_in(other_of(node)));
    }
    return masks;
  }

  [[nodiscard]] bool has_one_mask(const Chain& chain) const { return masks_in(chain).size() <= 1; }

  bool gradient(Id kept) {
    const auto& [query, key] = std::pair(g[m.product].operands[0], g[m.product].operands[1]);
    const Id value = g[m.output].operands[1];
    // The gradient of the weights: one product, some factors, and then the softmax's own.
    Id x = user_of(m.softmax, [&](Id user) {
      return g[user].op == Op::SoftmaxGrad && side(user, 1) == m.softmax;
    });
    if (x == kNone) return false;
    const Id grads = side(x, 0);
    Id product = grads;
    while (g[product].op == Op::Mul || g[product].op == Op::Div) product = side(product, 0);
    if (!is_product(product) || !is_transposed(g[product].operands[1], value) ||
        follow(product, m.weight_grads, [&](Id node, Id x) { return is_factor(node, x); }) !=
            grads ||
        masks_in(m.weight_grads) != masks_in(m.weights)) {
      return false;
    }
    m.grad = g[product].operands[0];
    inside_.append({product, x});

    const auto is_select = [&](Id node) { return g[node].op == Op::Select; };
    if (const auto* select = std::ranges::find_if(m.scores, is_select); select != m.scores.end()) {
      const int other = others_.at(*select);
      x = user_of(x, [&](Id user) {
        return is_select(user) && g[user].shape == g[*select].shape &&
               g[user].operands[0] == g[*select].operands[0] && side(user, 3 - other) == x &&
               is_number(g[user].operands[other]);
      });
      if (x == kNone) return false;
      others_[x] = other;
      m.score_grads.push_back(x);
      inside_.push_back(x);
    }
    x = follow(x, m.score_grads, [&](Id node, Id from) {
      return is_factor(node, from) && is_number(other_of(node));
    });

    const auto product_of = [&](Id array, const auto& is_it) {
      return user_of(array, [&](Id user) {
        return is_product(user) && is_it(g[user].operands[0], g[user].operands[1]);
      });
    };
    m.grads[0] = product_of(x, [&](Id a, Id b) { return plain(a) == x && is_transposed(b, key); });
    m.grads[1] =
        product_of(x, [&](Id a, Id b) { return is_transposed(a, query) && plain(b) == x; });
    m.key_grad_is_transposed = m.grads[1] != kNone;
    if (m.grads[1] == kNone)
      m.grads[1] = product_of(
          x, [&](Id a, Id b) { return is_transposed(a, x) && plain(b) == plain(query); });
    m.grads[2] = product_of(
        kept, [&](Id a, Id b) { return is_transposed(a, kept) && plain(b) == plain(m.grad); });
    // The gradient is made at its first product, and needs the output.
    return std::ranges::all_of(
        m.grads, [&](Id id) { return id == kNone || id > std::max(m.output, m.grad); });
  }

  // Whether nothing else reads what the match has taken, and nothing of it is one of its operands.
  [[nodiscard]] bool is_closed() const {
    Small<Id> users;
    for (const Id id : inside_) collect_users(id, users);
    const auto is_inside = [&](Id id) { return contains(inside_, id); };
    // Operands whose batches are grouped differently would broadcast to more.
    const auto has_grown = [&](Id id) { return g[id].numel() > g[m.product].numel(); };
    if (std::ranges::any_of(inside_, has_grown)) return false;
    const auto reads_inside = [&](Id operand) {
      while (regroups(operand) || transposes(operand)) operand = g[operand].operands[0];
      return is_inside(operand);
    };
    for (const Id node : m.scores) {
      if (reads_inside(other_of(node))) return false;
    }
    return !reads_inside(g[m.output].operands[1]) && (m.grad == kNone || !reads_inside(m.grad)) &&
           std::ranges::all_of(users, [&](Id user) {
             return user != kNone &&
                    (is_inside(user) || user == m.output || contains(m.grads, user));
           });
  }

  const ir::Graph& g;
  std::vector<Small<Id, 2>> users_;  // kNone stands for an output.
  std::map<Id, int> others_;         // Which operand other_of() is.
  Match m;
  Small<Id, 32> inside_;
};

// Builds the primitives of one match.
class Replacement {
 public:
  Replacement(const ir::Graph& graph, const Matcher& matcher, Match match)
      : g(graph), matcher_(matcher), m(std::move(match)), shape_(g[m.product].shape) {
    // Masks are broadcast along the batches as the model has grouped them.
    for (const Chain* chain : {&m.scores, &m.weights}) {
      for (const Id node : *chain) {
        if (g[node].rank() > length(shape_)) shape_ = g[node].shape;
      }
    }
  }

  Value make(Id id, Rebuilder& moved) {
    if (id == m.output) return reshape(forward(moved), g[id].shape);
    if (grads_.empty()) backward(moved);
    const auto which = std::ranges::find(m.grads, id) - m.grads.begin();
    const bool is_transposed = which == 1 && m.key_grad_is_transposed;
    return reshape(is_transposed ? transposed(grads_[1]) : grads_[which], g[id].shape);
  }

 private:
  // With this many dimensions of size 1 for heads that share keys.
  [[nodiscard]] Value batched(Value x, int groups) const {
    return reshape(x, joined(Dims(shape_.begin(), shape_.end() - 2), Dims(groups, 1),
                             Dims{x.size(-2), x.size(-1)}));
  }

  // An operand of `node`, which broadcasts to it.
  [[nodiscard]] Value for_scores(Value x, Id node) const {
    if (x.numel() == 1) return reshape(x, {});
    if (x.rank() <= 2) return x;
    Dims shape = x.shape();
    if (g[node].shape != shape_) {
      shape = g[node].shape;
      std::copy(x.node().shape.end() - 2, x.node().shape.end(), shape.end() - 2);
      return batched(broadcast(x, shape), 1);
    }
    shape.insert(shape.end() - 2, 1);
    return reshape(x, shape);
  }

  // A gradient's numbers may stand later in the graph than its first product.
  Value number(Id id, Rebuilder& moved) const {
    Node node = g[id];
    for (Id& operand : node.operands) operand = number(operand, moved).id();
    moved.graph().nodes.push_back(std::move(node));
    return {moved.graph(), moved.graph().size() - 1};
  }

  // `x` times the numbers in a factor.
  Value scaled(Value x, Op op, Id factor, Rebuilder& moved) const {
    if (matcher_.is_number(factor)) return apply(op, {x, number(factor, moved)});
    const Node& node = g[factor];
    if (node.op == Op::Reshape) return scaled(x, op, node.operands[0], moved);
    if (node.op != Op::Mul && node.op != Op::Div) return x;
    return scaled(scaled(x, op, node.operands[0], moved), node.op, node.operands[1], moved);
  }

  Value scaled(Value x, const Chain& chain, Rebuilder& moved) const {
    for (const Id node : chain) {
      if (g[node].op != Op::Select) x = scaled(x, g[node].op, matcher_.other_of(node), moved);
    }
    return x;
  }

  Value forward(Rebuilder& moved) {
    a.query = batched(moved[g[m.product].operands[0]], 1);
    a.key = transposed(batched(moved[g[m.product].operands[1]], 0));
    a.value = batched(moved[g[m.output].operands[1]], 0);
    a.scale = like(a.query, 1);
    a.safe_softmax = g[m.softmax].attrs[1] != 0;
    for (const Id id : m.scores) {
      const Node& node = g[id];
      const Value other = for_scores(moved[matcher_.other_of(id)], id);
      if (node.op == Op::Add) {
        a.bias = a.bias ? a.bias + other : other;
        if (a.fill) a.fill = a.fill + other;
      } else if (node.op == Op::Select) {
        const Value condition = for_scores(moved[node.operands[0]], id);
        a.hidden = matcher_.other_of(id) == node.operands[1] ? condition : ~condition;
        a.fill = other;
      } else {
        a.scale = apply(node.op, {a.scale, other});
      }
    }
    for (const Id id : m.weights) {
      const Id factor = matcher_.other_of(id);
      if (matcher_.is_number(factor)) continue;
      a.keep = for_scores(reshape(moved[matcher_.mask_in(factor)], g[factor].shape), id);
    }
    results_ = attend(a);
    return scaled(results_[0], m.weights, moved);
  }

  void backward(Rebuilder& moved) {
    a.grad = batched(moved[m.grad], 1);
    a.peak = results_[1];
    a.share = 1 / results_[2];
    a.along_output = sum(a.grad * results_[0], {a.grad.rank() - 1});
    const Value after_softmax = scaled(like(a.query, 1), m.score_grads, moved);
    if (a.hidden) a.grad_fill = number(matcher_.other_of(m.score_grads[0]), moved);
    a.grad_scale = scaled(after_softmax, m.weight_grads, moved);
    // The factors of the weights' gradient did not apply to what replaced it.
    if (a.hidden && !m.weight_grads.empty()) {
      a.grad_fill = where(eq(a.grad_fill, 0), a.grad_fill,
                          a.grad_fill / scaled(like(a.query, 1), m.weight_grads, moved));
    }
    grads_ = attend(a);
    grads_[2] = scaled(grads_[2], m.weights, moved);
  }

  const ir::Graph& g;
  const Matcher& matcher_;
  Match m;
  Dims shape_;
  ir::Attention<Value> a;
  ir::Values results_, grads_;
};

}  // namespace

void recognize_attention(ir::Graph& graph, const AttentionSupport& support) {
  if (std::ranges::none_of(graph.nodes, ir::is_softmax, &Node::op)) return;
  Matcher matcher(graph);
  std::map<Id, std::shared_ptr<Replacement>> replacements;
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op != Op::Softmax) continue;
    const std::optional<Match> match = matcher.around(id);
    if (!match || !support.suits_flash(graph[graph[match->product].operands[0]],
                                       graph[graph[match->output].operands[1]])) {
      continue;
    }
    const auto replacement = std::make_shared<Replacement>(graph, matcher, *match);
    replacements[match->output] = replacement;
    for (const Id grad : match->grads) {
      if (grad != kNone) replacements[grad] = replacement;
    }
  }
  Rebuilder moved(graph);
  moved.run([&](Id id) {
    if (is_softmax(graph[id].op)) return spelled_out_softmax(graph[id], moved);
    const auto found = replacements.find(id);
    return found != replacements.end() ? found->second->make(id, moved) : Value();
  });
  fold_constants(graph);
  simplify(graph);
  remove_dead_code(graph);
}

}  // namespace lazuli::passes
