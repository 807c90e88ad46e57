// Runs a graph as XLA programs, and keeps its arrays in XLA's memory.
#include "xla/compile.h"

#include <map>
#include <mutex>
#include <set>

#include "base/error.h"
#include "ir/custom_call.h"
#include "observe/metrics.h"
#include "xla/arrays.h"
#include "xla/stages.h"

namespace lazuli::xla {
namespace {

using ir::Id;
using ir::Op;
using stablehlo::Function;

// The values that cross between the stages of one run, and between XLA and the host.
class Values {
 public:
  Values(const ir::Graph& graph, const ir::Invocation& invocation)
      : graph_(graph), invocation_(invocation) {}

  void set(Id id, ArrayRef array) { arrays_[id] = std::move(array); }
  char* make_on_host(Id id) { return (blocks_[id] = memory::block(graph_[id].bytes())).get(); }

  ArrayRef remote(Id id, ArrayType type) {
    const ir::Node& node = graph_[id];
    // A residence keeps its array, and most arguments have one.
    if (node.op == Op::Input) {
      if (Residence* residence = invocation_.inputs[node.attrs[0]].residence)
        return array_of(*residence, type);
    }
    ArrayRef& array = arrays_[id];
    if (!array) array = node.op == Op::Input ? host_input(node, type) : upload(type, on_host(id));
    return array;
  }

  char* on_host(Id id) {
    if (graph_[id].op == Op::Input) {
      const ir::InputBuffer& buffer = invocation_.inputs[graph_[id].attrs[0]];
      return buffer.residence != nullptr ? buffer.residence->fetch() : buffer.data;
    }
    if (!blocks_.contains(id)) arrays_.at(id)->download(make_on_host(id));
    return blocks_[id].get();
  }

 private:
  ArrayRef host_input(const ir::Node& node, ArrayType type) {
    const ir::InputBuffer& buffer = invocation_.inputs[node.attrs[0]];
    const auto fresh = [&] { return upload(type, buffer.data); };
    // No recipe of packed weights is this short.
    const std::array recipe{
        buffer.offset, node.numel(),
        type.client << 9 | (type.is_everywhere ? 1 << 8 : 0) | static_cast<int64_t>(type.dtype)};
    const ArrayRef kept =
        buffer.derived != nullptr
            ? buffer.derived->get(recipe, {buffer.offset, buffer.offset + node.bytes()}, fresh)
            : nullptr;
    return kept ? kept : fresh();
  }

  const ir::Graph& graph_;
  const ir::Invocation& invocation_;
  std::map<Id, ArrayRef> arrays_;
  std::map<Id, memory::Block> blocks_;
};

// A program's params seldom change in inference, and an upload takes as long as a small run.
class LastParams {
 public:
  ArrayRef array_of(std::span<const ir::Word> words, bool is_everywhere) {
    std::unique_lock lock(mutex_);
    if (std::ranges::equal(words, words_)) return array_;
    lock.unlock();  // An upload takes the GIL.
    ArrayRef array = upload({ir::DType::I64, length(words), nullptr, is_everywhere},
                            reinterpret_cast<const char*>(words.data()));
    lock.lock();
    words_.assign(words.begin(), words.end());
    return array_ = array;
  }

 private:
  std::mutex mutex_;
  std::vector<ir::Word> words_;
  ArrayRef array_;
};

// A program has one order of its devices.
void require_one_order(const ir::Graph& graph, const ir::Shardings& shardings) {
  std::set<std::string_view> orders;
  for (const ir::Sharding* sharding : shardings.on_meshes(graph)) orders.insert(sharding->order());
  if (orders.size() > 1) throw InternalError("its meshes have their devices in different orders");
}

// A stage's program, with the arrays that it takes and gives.
struct Loaded {
  std::unique_ptr<Program> program;  // Null if it has no results.
  std::vector<ArrayType> arguments, results;
  LastParams params;
};

class XlaExecutable final : public ir::Executable {
 public:
  XlaExecutable(ir::Graph graph, const std::vector<int>& dead_inputs,
                const ir::Shardings& shardings, const stablehlo::Options& options)
      : graph_(std::move(graph)),
        stages_(split_into_stages(graph_, dead_inputs)),
        loaded_(stages_.size()),
        is_kept_(graph_.num_inputs) {
    const ir::Sharding* some_sharding = shardings.some_on_a_mesh(graph_);
    std::map<Id, const ir::Sharding*> handed;
    for (int i = 0; i < length(stages_); ++i) {
      Function& function = stages_[i].function;
      function.some_sharding = some_sharding;
      for (Function::Port& port : function.arguments) {
        const ir::Node& node = graph_[port.value];
        port.sharding = node.op == Op::Input ? shardings.inputs[node.attrs[0]] : handed[port.value];
      }
      if (!function.results.empty()) load(i, shardings, options);
      for (const Function::Port& port : function.results) handed[port.value] = port.sharding;
    }
    for (Id id = 0; id < graph_.size(); ++id) {
      const ir::Node& node = graph_[id];
      if (node.op == Op::Input) is_kept_[node.attrs[0]] = true;
      if (node.op == Op::Result) results_.emplace(node.operands[0], id);
    }
    for (const ir::Output& output : graph_.outputs) {
      if (output.replaces >= 0) is_kept_[output.replaces] = false;
    }
  }

  [[nodiscard]] bool run(const ir::Invocation& invocation) const override {
    Values values(graph_, invocation);
    for (int i = 0; i + 1 < length(stages_); ++i) {
      const Stage& stage = stages_[i];
      const std::vector<ArrayRef> results = run_program(i, values, invocation);
      for (int k = 0; k < length(results); ++k) {
        values.set(stage.function.results[k].value, results[k]);
      }
      if (stage.flag != ir::kNone && *values.on_host(stage.flag) != 0) return false;
      if (stage.call != ir::kNone && !call(stage.call, values, invocation)) return false;
    }
    const std::vector<ArrayRef> outputs = run_program(length(stages_) - 1, values, invocation);
    for (int i = 0; i < length(outputs); ++i) {
      if (Residence* residence = invocation.output_residences[i]) {
        residence->remote = outputs[i];
        residence->on_host = false;
      } else {
        outputs[i]->download(invocation.outputs[i]);
      }
    }
    return true;
  }

  [[nodiscard]] bool has_own_memory() const override { return true; }
  [[nodiscard]] bool derives_from(int input) const override { return is_kept_[input]; }
  [[nodiscard]] size_t bytes() const override { return bytes_; }
  [[nodiscard]] std::vector<ir::Collective> collectives() const override {
    std::vector<ir::Collective> all;
    for (const Loaded& loaded : loaded_) {
      if (loaded.program) std::ranges::move(loaded.program->collectives(), std::back_inserter(all));
    }
    return all;
  }

 private:
  static constexpr size_t kBytesPerProgram = 256 << 10;
  static constexpr size_t kBytesPerCharacter = 8;

  [[nodiscard]] Span span_of(const Function& function) const {
    const auto reduces = [&](Id id) { return call_of<ir::AllReduce>(graph_, graph_[id]); };
    if (function.has_mesh()) return Span::Mesh;
    return std::ranges::any_of(function.body, reduces) ? Span::Replicas : Span::Local;
  }

  // Gives a stage's results the shardings that are known, and returns which are left to XLA.
  std::vector<bool> shape_results(int stage, const ir::Shardings& shardings) {
    Function& function = stages_[stage].function;
    const bool is_last = stage + 1 == length(stages_);
    std::vector<bool> chooses(function.results.size());
    for (int k = 0; k < length(chooses); ++k) {
      Function::Port& port = function.results[k];
      if (is_last) port.sharding = shardings.outputs[k];
      const bool replaces = is_last && graph_.outputs[k].replaces >= 0;
      if (function.has_mesh() && port.sharding == nullptr && !replaces) port.leave_open(graph_);
      chooses[k] = port.is_open;
    }
    for (Function::Port& port : function.arguments) {
      const int k = port.becomes;
      if (k >= 0 && (chooses[k] || function.results[k].sharding != port.sharding))
        port.becomes = -1;
    }
    return chooses;
  }

  void load(int stage, const ir::Shardings& shardings, stablehlo::Options options) {
    const std::vector<bool> chooses = shape_results(stage, shardings);
    Function& function = stages_[stage].function;
    Loaded& loaded = loaded_[stage];
    const Span span = span_of(function);
    options.names_origins = span != Span::Local;
    const std::string text = emit(graph_, function, options);
    loaded.program = client->compile(text, span, chooses);
    // PJRT does not tell what a program costs to keep; it grows with the text.
    bytes_ += kBytesPerProgram + kBytesPerCharacter * text.size();
    const auto type_of = [&](const Function::Port& port) {
      if (port.sharding != nullptr) return ArrayType::of(*port.sharding, function.has_mesh());
      const ir::Node& node = graph_[port.value];
      return ArrayType{node.dtype, node.numel(), nullptr, function.has_mesh()};
    };
    for (const Function::Port& port : function.arguments) loaded.arguments.push_back(type_of(port));
    for (int k = 0; k < length(chooses); ++k) {
      Function::Port& port = function.results[k];
      if (chooses[k])
        port.sharding = loaded.program->choice(k, graph_[port.value].dtype, port.shape).interned();
      loaded.results.push_back(type_of(port));
    }
  }

  std::vector<ArrayRef> run_program(int stage, Values& values,
                                    const ir::Invocation& invocation) const {
    static auto& donations = metrics::counter("xla_donations");
    Loaded& loaded = loaded_[stage];
    if (!loaded.program) return {};
    const Function& function = stages_[stage].function;
    std::vector<ArrayRef> arguments;
    arguments.reserve(function.arguments.size() + 1);
    for (const Function::Port& argument : function.arguments)
      arguments.push_back(values.remote(argument.value, loaded.arguments[arguments.size()]));
    donations += std::ranges::count_if(function.arguments,
                                       [](const auto& port) { return port.becomes >= 0; });
    if (function.num_params > 0) {
      arguments.push_back(loaded.params.array_of(invocation.params.first(function.num_params),
                                                 function.has_mesh()));
    }
    return loaded.program->run(arguments, loaded.results);
  }

  bool call(Id id, Values& values, const ir::Invocation& invocation) const {
    const ir::Node& node = graph_[id];
    Small<char*> operands;
    for (const Id operand : node.operands) operands.push_back(values.on_host(operand));
    Small<char*> results(node.attrs[1], nullptr);
    for (auto [result, end] = results_.equal_range(id); result != end; ++result) {
      results[graph_[result->second].attrs[0]] = values.make_on_host(result->second);
    }
    return graph_.externs[node.attrs[0]]->run(operands, results, invocation.params);
  }

  ir::Graph graph_;
  std::vector<Stage> stages_;
  mutable std::vector<Loaded> loaded_;
  std::multimap<Id, Id> results_;  // Of each extern call.
  std::vector<bool> is_kept_;      // By input: it is read, and not replaced.
  size_t bytes_ = 0;
};

}  // namespace

std::unique_ptr<ir::Executable> compile(ir::Graph graph, const std::vector<int>& dead_inputs,
                                        const ir::Shardings& shardings,
                                        const stablehlo::Options& options) {
  require_one_order(graph, shardings);
  merge_checks(graph);
  return std::make_unique<XlaExecutable>(std::move(graph), dead_inputs, shardings, options);
}

}  // namespace lazuli::xla
