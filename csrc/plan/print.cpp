// Plans as trees of text: for each launch its name, then the decisions that were made for it.
#include "base/text.h"
#include "plan/plan.h"

namespace lazuli::plan {
namespace {

std::string counted(int64_t count, const char* noun) {
  return str(count, " ", noun, count == 1 ? "" : "s");
}

std::string text_of(const Place& place) {
  std::string text =
      std::array{"", "arena", "in", "out", "params", "scratch", "spare", "weight", ""}[place.base];
  if (contains(std::array{Place::Input, Place::Output, Place::Packed}, place.base))
    text += str(place.index);
  if (place.base == Place::Packed || (place.offset == 0 && place.moves.empty())) return text;
  return text + "+" + moves_text(place);
}

// Each array is named once, by its first place; counters and offsets are left out.
std::string text_of(const std::vector<Place>& places) {
  constexpr size_t kMostShown = 6;
  std::vector<std::string> names;
  for (const Place& place : places) {
    if (place.base == Place::Number || place.base == Place::Own || contains(names, text_of(place)))
      continue;
    names.push_back(names.size() == kMostShown ? "..." : text_of(place));
    if (names.size() > kMostShown) break;
  }
  return join(names, " ");
}

std::string text_of(const Nest& nest) {
  return str("kernel ", nest.kernel, " on ", text_of(nest.places),
             nest.staged.empty() ? "" : str(", ", nest.staged.size(), " transposed"));
}

std::string text_of(const Gemm& gemm) {
  const auto* in_registers = std::get_if<Gemm::InRegisters>(&gemm.epilogue);
  const bool repacks = gemm.repack && gemm.repack->first_column == 0;
  const size_t chunks = (repacks ? gemm.repack->depth : gemm.depth).chunks.size();
  return str(text_of(gemm.a), " * ", text_of(gemm.b), repacks ? " packed by each task" : "",
             gemm.kernels.along_depth ? " read along the sum" : "",
             chunks > 1 ? str(", in ", chunks, " chunks") : "",
             gemm.kernels.matrix_words > 0 ? ", in matrices" : "", "; ",
             in_registers != nullptr ? "finished in registers, on " + text_of(in_registers->places)
                                     : "then " + text_of(std::get<Nest>(gemm.epilogue)));
}

std::string text_of(const Loop& loop) { return text_of(loop.nest); }
std::string text_of(const Par& /*par*/) { return "par"; }
std::string text_of(const Alloc& alloc) { return str("alloc ", alloc.bytes, " bytes"); }
std::string text_of(const Check& check) { return "fails if " + text_of(check.failed); }

std::string text_of(const Pack& pack) {
  return str("pack by ", text_of(pack.packing.nest), " to ", text_of(pack.to));
}

std::string text_of(const Copy& copy) {
  return str(copy.bytes.size, " bytes from ", text_of(copy.from), " to ", text_of(copy.to));
}

std::string text_of(const Call& call) {
  return str("from ", text_of(call.operands), " to ", text_of(call.results));
}

std::string text_of(const If& choice) {
  return (choice.flags.base == Place::Packed ? "if packed " : "if none of ") +
         text_of(choice.flags);
}

std::string text_of(const Plan& plan, const Seq& nodes, const std::string& outer, int depth) {
  std::string text;
  for (const Node& node : nodes) {
    const std::string indent = node.launch < 0 ? outer : outer + "  ";
    if (node.launch >= 0)
      text += str(outer, plan.names[node.launch], ": ", counted(node.threads, "thread"), ", ",
                  counted(node.tasks, "task"), "\n");
    const auto add = [&]<class Work>(const Work& work) {
      constexpr bool kIsFor = std::is_same_v<Work, For>;
      if constexpr (std::is_same_v<Work, Seq>) {
        text += text_of(plan, work, indent, depth);
      } else if constexpr (kIsFor) {
        text += indent + to_text(work.turns, depth) + (work.hull ? ", within bounds\n" : "\n");
      } else {
        text += indent + text_of(work) + "\n";
      }
      if constexpr (requires { work.body; })
        text += text_of(plan, work.body, indent + "  ", depth + kIsFor);
      if constexpr (requires { work.otherwise; })
        text += indent + "else\n" + text_of(plan, work.otherwise, indent + "  ", depth);
    };
    std::visit(add, node.work);
  }
  return text;
}

}  // namespace

std::string moves_text(const Place& place) {
  std::vector<std::string> terms;
  if (place.offset != 0 || place.moves.empty()) terms.push_back(str(place.offset));
  for (const auto [counter, bytes] : place.moves) {
    const std::string name = counter >= 0
                                 ? str("p", counter)
                                 : str(std::array{"i", "n", "parity"}[~counter % kCountersOfAFor],
                                       ~counter / kCountersOfAFor);
    terms.push_back(bytes == 1 ? name : str(bytes, "*", name));
  }
  return join(terms, "+");
}

std::string to_text(const Turns& turns, int depth) {
  return str(turns.parallel ? "parallel for i" : "for i", depth, " in ",
             moves_text(turns.span.begin), "..", moves_text(turns.span.end),
             turns.block > 1 ? str(" by ", turns.block) : "",
             turns.stride > 1 ? str(", one block in ", turns.stride) : "");
}

std::string to_text(const Plan& plan) {
  return str(counted(plan.kernels, "kernel"), ", arena ", plan.arena_bytes, " bytes, scratch ",
             plan.scratch_bytes, " bytes a thread\n", text_of(plan, plan.body, "", 0));
}

}  // namespace lazuli::plan
