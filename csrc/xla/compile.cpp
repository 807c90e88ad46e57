// Runs a graph as XLA programs, and keeps its arrays in XLA's memory.
#include "xla/compile.h"

#include <map>
#include <mutex>

#include "observe/metrics.h"
#include "xla/client.h"
#include "xla/stages.h"

namespace lazuli::xla {
namespace {

using ir::Id;
using ir::Op;
using stablehlo::Function;

ArrayType type_of(const ir::Node& node) { return {node.dtype, node.numel()}; }

ArrayRef upload(ArrayType type, const char* data) {
  static auto& uploads = metrics::counter("xla_uploads");
  static auto& bytes = metrics::counter("xla_bytes_uploaded");
  ++uploads;
  bytes += type.bytes();
  return client->upload(type, data);
}

// The values that cross between the stages of one run, and between XLA and the host.
class Values {
 public:
  Values(const ir::Graph& graph, const ir::Invocation& invocation)
      : graph_(graph), invocation_(invocation) {}

  void set(Id id, ArrayRef array) { arrays_[id] = std::move(array); }
  char* make_on_host(Id id) { return (blocks_[id] = memory::block(graph_[id].bytes())).get(); }

  ArrayRef remote(Id id) {
    const ir::Node& node = graph_[id];
    // A residence keeps its array, and most arguments have one.
    if (node.op == Op::Input && invocation_.inputs[node.attrs[0]].residence != nullptr)
      return input(node);
    ArrayRef& array = arrays_[id];
    if (!array) array = node.op == Op::Input ? input(node) : upload(type_of(node), on_host(id));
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
  ArrayRef input(const ir::Node& node) {
    const ir::InputBuffer& buffer = invocation_.inputs[node.attrs[0]];

    if (Residence* residence = buffer.residence) {
      ArrayRef array = std::dynamic_pointer_cast<Array>(residence->remote);
      if (array && array->type == type_of(node)) return array;
      residence->remote = array = upload(type_of(node), residence->fetch());
      return array;
    }
    const auto fresh = [&] { return upload(type_of(node), buffer.data); };
    // No recipe of packed weights is this short.
    const std::array recipe{buffer.offset, static_cast<int64_t>(node.dtype), node.numel()};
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
  ArrayRef array_of(std::span<const ir::Word> words) {
    std::unique_lock lock(mutex_);
    if (std::ranges::equal(words, words_)) return array_;
    lock.unlock();  // An upload takes the GIL.
    ArrayRef array =
        upload({ir::DType::I64, length(words)}, reinterpret_cast<const char*>(words.data()));
    lock.lock();
    words_.assign(words.begin(), words.end());
    return array_ = array;
  }

 private:
  std::mutex mutex_;
  std::vector<ir::Word> words_;
  ArrayRef array_;
};

class XlaExecutable final : public ir::Executable {
 public:
  XlaExecutable(ir::Graph graph, const std::vector<int>& dead_inputs,
                const stablehlo::Options& options)
      : graph_(std::move(graph)),
        stages_(split_into_stages(graph_, dead_inputs)),
        params_(stages_.size()),
        is_kept_(graph_.num_inputs) {
    for (const Stage& stage : stages_) {
      const bool idle = stage.function.results.empty();
      const std::string text = idle ? "" : emit(graph_, stage.function, options);
      programs_.push_back(idle ? nullptr : client->compile(text));
      // PJRT does not tell what a program costs to keep; it grows with the text.
      bytes_ += kBytesPerProgram + kBytesPerCharacter * text.size();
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

 private:
  static constexpr size_t kBytesPerProgram = 256 << 10;
  static constexpr size_t kBytesPerCharacter = 8;

  std::vector<ArrayRef> run_program(int stage, Values& values,
                                    const ir::Invocation& invocation) const {
    static auto& donations = metrics::counter("xla_donations");
    if (!programs_[stage]) return {};
    const Function& function = stages_[stage].function;
    std::vector<ArrayRef> arguments;
    arguments.reserve(function.arguments.size() + 1);
    for (const Function::Port& argument : function.arguments) {
      arguments.push_back(values.remote(argument.value));
      if (argument.becomes >= 0) ++donations;
    }
    if (function.num_params > 0) {
      arguments.push_back(params_[stage].array_of(invocation.params.first(function.num_params)));
    }
    std::vector<ArrayType> types;
    types.reserve(function.results.size());
    for (const Function::Port& result : function.results) {
      types.push_back(type_of(graph_[result.value]));
    }
    return programs_[stage]->run(arguments, types);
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
  std::vector<std::unique_ptr<Program>> programs_;
  mutable std::vector<LastParams> params_;
  std::multimap<Id, Id> results_;  // Of each extern call.
  std::vector<bool> is_kept_;      // By input: it is read, and not replaced.
  size_t bytes_ = 0;
};

}  // namespace

std::unique_ptr<ir::Executable> compile(ir::Graph graph, const std::vector<int>& dead_inputs,
                                        const stablehlo::Options& options) {
  merge_checks(graph);
  return std::make_unique<XlaExecutable>(std::move(graph), dead_inputs, options);
}

}  // namespace lazuli::xla
