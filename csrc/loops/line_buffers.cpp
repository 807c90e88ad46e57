// Fuses across a window, as a depthwise convolution's, whose operand would outgrow the caches. A
// task goes down some lines of one image. For each, it makes the operand's new lines in a ring in
// scratch memory, slides the window along them, and hands the line of results to what reads that.
#include <utility>

#include "base/text.h"
#include "loops/stages.h"
#include "loops/tuning.h"

namespace lazuli::loops {
namespace {

// The Fors, from the outside in. The last picks the lines for a writer, or skips the first turns.
enum Level : uint8_t { kImages, kTasks, kTurns, kOwn };
// Of a window, in lines.
constexpr int64_t kLongestStep = 4;

int64_t bytes_of(const Access& access, int64_t elements) {
  return elements * size_of(access.dtype);
}

// The one of its nests that uses the variable.
Nest& nest_with(Statement& statement, int variable) {
  const bool is_operand =
      statement.gemm && statement.gemm->operands.accesses[0].variable == variable;
  return is_operand ? statement.gemm->operands : statement.nest;
}

const Access& access_to(Statement& statement, int variable) {
  return *std::ranges::find(nest_with(statement, variable).accesses, variable, &Access::variable);
}

void for_each_access(Statement& statement, const auto& visit) {
  std::ranges::for_each(statement.nest.accesses, visit);
  if (statement.gemm) std::ranges::for_each(statement.gemm->operands.accesses, visit);
}

// Leaves one of `count` equal parts of an axis, which the For at `depth` picks.
bool leave_one(Nest& nest, int axis, int64_t count, int depth) {
  if (nest.extents[axis] % count != 0 || (nest.roles[axis] != kOuter && nest.roles[axis] != kRow))
    return false;
  nest.extents[axis] /= count;
  nest.follow(axis, depth, nest.extents[axis]);
  if (nest.extents[axis] == 1) nest.fix_axis(axis, 0);
  return true;
}

// Narrows a statement to one of its steps of so many bytes through a variable. Returns how many
// there are, or 0 if it does not step so.
int64_t narrow(Statement& statement, int variable, int64_t bytes, int depth) {
  Nest& nest = nest_with(statement, variable);
  const Access access = access_to(statement, variable);
  if (nest.axes() == 0) return 1;
  const int axis = static_cast<int>(stride_order(access.strides)[0]);
  const int64_t step = bytes_of(access, access.strides[axis]);
  if (step * nest.extents[axis] <= bytes) return 1;
  if (bytes % step != 0 || step * nest.extents[axis] % bytes != 0) return 0;
  const int64_t count = step * nest.extents[axis] / bytes;
  if (!statement.gemm) return leave_one(nest, axis, count, depth) ? count : 0;
  return axis == 0 && leave_one(statement.nest, 0, count, depth) &&
                 leave_one(statement.gemm->operands, 0, count, depth)
             ? count
             : 0;
}

// The lines of a variable that a narrowed statement starts in. Empty unless each access keeps to
// one, and all move alike.
plan::Range lines_of(Statement& statement, int variable, int64_t pitch) {
  const Nest& nest = nest_with(statement, variable);
  const Access& first = access_to(statement, variable);
  plan::Range lines{INT64_MAX, 0};
  for (const Access& access : nest.accesses) {
    if (access.variable != variable) continue;
    const auto [low, high] = nest.bounds(access);
    const int64_t line = bytes_of(access, low) / pitch;
    if (low < 0 || bytes_of(access, high + 1) > (line + 1) * pitch || access.moves != first.moves ||
        access.dtype != first.dtype || pitch % size_of(access.dtype) != 0)
      return {};
    lines = {std::min(lines.begin, line), std::max(lines.end, line + 1)};
  }
  return lines;
}

// Statements that are narrowed to one line each.
struct Pipeline {
  struct Writer {
    Statement statement;
    plan::Range lines;  // Of the window's operand.
  };
  std::vector<int> members;  // Where they were.
  std::vector<Writer> writers;
  Seq readers;  // The window, and then each that reads the one before.
  std::vector<int> passed_on;
  int operand = -1;
  int64_t images = 1, results = 0;  // The second counts lines.
  int64_t pitch = 0, step = 0;      // The operand's bytes in a line, and its lines for each result.
  plan::Range window;
};

class LineFuser {
 public:
  LineFuser(Program& program, const Target& target) : program_(program), target_(target) {}

  void run() {
    if (std::ranges::none_of(program_.variables, [&](const Variable& v) { return is_large(v); }))
      return;
    readers_.resize(program_.variables.size());
    writers_.resize(program_.variables.size());
    for (int i = 0; i < length(program_.body); ++i) {
      program_.body[i].for_each_use([&](int variable, bool written) {
        Small<int, 2>& users = (written ? writers_ : readers_)[variable];
        if (users.empty() || users.back() != i) users.push_back(i);
      });
    }
    for (int variable = 0; variable < length(program_.variables); ++variable) {
      if (!is_large(program_.variables[variable]) || readers_[variable].size() != 1) continue;
      for (int64_t step = 1; step <= kLongestStep; ++step) {
        Pipeline pipeline{.operand = variable, .step = step};
        if (!take_window(pipeline) || !take_writers(pipeline)) continue;
        while (take_reader(pipeline)) {
        }
        replace(std::move(pipeline));
        break;
      }
    }
    std::erase_if(program_.body, [](const Statement& s) { return s.kind == Statement::Par; });
  }

 private:
  [[nodiscard]] bool is_large(const Variable& variable) const {
    return variable.home == Variable::Nowhere && pays_to_buffer_lines(variable.bytes, target_);
  }

  // A copy of it, if it can run in a task and uses the variable in a plain way.
  [[nodiscard]] std::optional<Statement> copy_of(int position, int variable) const {
    const Statement& statement = program_.body[position];
    if (!statement.has_code() || statement.ordered) return {};
    Statement copy{.kind = statement.kind, .nest = statement.nest};
    if (statement.gemm) {
      const Nest& operands = statement.gemm->operands;
      const Access& right = operands.accesses[1];
      // Each line reads all of the weight again.
      if (statement.gemm->winograd_tile != 0 || contains(operands.roles, kBatch) ||
          right.variable == variable ||
          4 * bytes_of(right, operands.reach(right)) > target_.l2_bytes ||
          (operands.accesses[0].variable == variable &&
           std::ranges::count(copy.nest.accesses, variable, &Access::variable) > 0))
        return {};
      copy.gemm = std::make_unique<Gemm>(*statement.gemm);
      copy.gemm->is_invariant = true;
    }
    bool is_plain = true;
    for_each_access(copy, [&](const Access& access) {
      if (access.variable == variable) is_plain &= !access.indirect && access.moves.empty();
      // Only a statement by itself can write over an input.
      if (access.written) is_plain &= !replaces_input(access.variable);
    });
    return is_plain ? std::optional(std::move(copy)) : std::nullopt;
  }

  [[nodiscard]] bool replaces_input(int variable) const {
    const Variable& v = program_.variables[variable];
    return v.home == Variable::Output && program_.outputs[v.position].replaces >= 0;
  }

  // The variable that it writes, or -1 if there are several.
  static int result_of(const Statement& statement) {
    const auto& accesses = statement.nest.accesses;
    const int result = std::ranges::find(accesses, true, &Access::written)->variable;
    const auto is_other = [&](const Access& a) { return a.written && a.variable != result; };
    return std::ranges::any_of(accesses, is_other) ? -1 : result;
  }

  static bool has_enough_rows(const Statement& line) {
    return !line.gemm || line.gemm->operands.extent_of(kRow) >= 4 * plan::kTileRows;
  }

  [[nodiscard]] int64_t image_bytes(const Pipeline& pipeline, int variable) const {
    return program_.variables[variable].bytes / pipeline.images;
  }

  [[nodiscard]] bool narrow_to_image(const Pipeline& pipeline, Statement& statement,
                                     int variable) const {
    return narrow(statement, variable, image_bytes(pipeline, variable), kImages) == pipeline.images;
  }

  bool take_window(Pipeline& pipeline) const {
    const int position = readers_[pipeline.operand][0];
    std::optional<Statement> window = copy_of(position, pipeline.operand);
    if (!window || window->gemm || window->nest.axes() < 2) return false;
    const auto outermost = [&] {
      const Access& tap = access_to(*window, pipeline.operand);
      const int64_t axis = stride_order(tap.strides)[0];
      return std::pair(window->nest.extents[axis], bytes_of(tap, tap.strides[axis]));
    };
    if (const auto [count, bytes] = outermost();
        count * bytes == program_.variables[pipeline.operand].bytes) {
      pipeline.images = count;
      if (!narrow_to_image(pipeline, *window, pipeline.operand)) return false;
    }
    const int64_t bytes = outermost().second;
    pipeline.pitch = bytes / pipeline.step;
    if (bytes % pipeline.step != 0 || pipeline.pitch < shortest_buffered_line(target_))
      return false;
    pipeline.results = narrow(*window, pipeline.operand, bytes, kTurns);
    pipeline.window = lines_of(*window, pipeline.operand, pipeline.pitch);
    if (pipeline.results <= 1 || pipeline.window.size() <= pipeline.step ||
        2 * pipeline.window.size() * pipeline.pitch > target_.l2_bytes ||
        pipeline.images * pipeline.results < target_.threads * fewest_results(pipeline))
      return false;
    pipeline.members.push_back(position);
    pipeline.readers.push_back(std::move(*window));
    return true;
  }

  // For a thread. It makes the first lines of its window again, which then adds an eighth at most.
  static int64_t fewest_results(const Pipeline& pipeline) {
    return ceil_div(8 * (pipeline.window.size() - pipeline.step), pipeline.step);
  }

  bool take_writers(Pipeline& pipeline) const {
    // Each is asked at every turn. This is enough for a few arrays side by side, and their borders.
    constexpr size_t kMostWriters = 12;
    if (writers_[pipeline.operand].size() > kMostWriters) return false;
    for (const int position : writers_[pipeline.operand]) {
      std::optional<Statement> writer = copy_of(position, pipeline.operand);
      if (!writer || result_of(*writer) != pipeline.operand || position == pipeline.members[0] ||
          !narrow_to_image(pipeline, *writer, pipeline.operand))
        return false;
      const int64_t count = narrow(*writer, pipeline.operand, pipeline.pitch, kOwn);
      const plan::Range first = lines_of(*writer, pipeline.operand, pipeline.pitch);
      if (count == 0 || first.size() != 1 || !has_enough_rows(*writer)) return false;
      pipeline.members.push_back(position);
      pipeline.writers.push_back({std::move(*writer), {first.begin, first.begin + count}});
    }
    return !pipeline.writers.empty();
  }

  bool take_reader(Pipeline& pipeline) const {
    Statement& last = pipeline.readers.back();
    const int variable = result_of(last);
    if (variable < 0 || program_.variables[variable].home != Variable::Nowhere ||
        readers_[variable].size() != 1 || writers_[variable].size() != 1)
      return false;
    const int position = readers_[variable][0];
    std::optional<Statement> reader = copy_of(position, variable);
    const int64_t pitch = image_bytes(pipeline, variable) / pipeline.results;
    if (!reader ||
        pitch * pipeline.results * pipeline.images != program_.variables[variable].bytes ||
        4 * pitch > target_.l2_bytes)
      return false;
    // One that fills a padded array is better left for the next window.
    const int result = result_of(*reader);
    if (result >= 0 && writers_[result].size() > 1 && is_large(program_.variables[result]))
      return false;
    if (!narrow_to_image(pipeline, *reader, variable) ||
        narrow(*reader, variable, pitch, kTurns) != pipeline.results || !has_enough_rows(*reader))
      return false;
    const auto moves_of = [&](Statement& user) {
      Access access = access_to(user, variable);
      for (auto& [counter, stride] : access.moves) stride = bytes_of(access, stride);
      return access.moves;
    };
    for (Statement* user : {&last, &*reader}) {
      const plan::Range lines = lines_of(*user, variable, pitch);
      if (lines.begin != 0 || lines.end != 1 || access_to(*user, variable).indirect) return false;
    }
    if (moves_of(last) != moves_of(*reader)) return false;
    pipeline.members.push_back(position);
    pipeline.readers.push_back(std::move(*reader));
    pipeline.passed_on.push_back(variable);
    return true;
  }

  // Returns the bytes of the ring and of the lines that are passed on.
  int64_t move_to_scratch(Pipeline& pipeline) const {
    const int64_t ring = pipeline.window.size() * pipeline.pitch;
    int64_t taken = round_up(ring, plan::kLine);
    const auto move = [&](int variable, const auto& edit) {
      const auto visit = [&](Access& access) {
        if (access.variable != variable) return;
        access.variable = kScratch;
        edit(access);
      };
      for (Pipeline::Writer& writer : pipeline.writers) for_each_access(writer.statement, visit);
      for (Statement& reader : pipeline.readers) for_each_access(reader, visit);
    };
    move(pipeline.operand, [&](Access& access) {
      if (pipeline.images > 1) access.moves.erase(access.moves.begin());
      access.period = ring / size_of(access.dtype);
    });
    for (const int variable : pipeline.passed_on) {
      move(variable, [&](Access& access) {
        access.moves.clear();
        access.offset += taken / size_of(access.dtype);
      });
      taken += round_up(image_bytes(pipeline, variable) / pipeline.results, plan::kLine);
    }
    return taken;
  }

  // What a task does at each turn. The first few turns only fill the ring, unless the
  // task before has left it full.
  static Seq turn_of(Pipeline& pipeline, int64_t early) {
    const auto turns = [](int64_t offset, const std::vector<plan::Place::Move>& moves,
                          int64_t count, int64_t size) {
      return Scope{{plan::Span{
          {.offset = offset, .moves = moves}, {.offset = offset + count, .moves = moves}, size}}};
    };
    const int64_t turn = plan::position_at(kTurns);
    Seq body;
    for (auto& [statement, lines] : pipeline.writers) {
      const int64_t first = pipeline.window.end - (early + 1) * pipeline.step - lines.begin;
      body.push_back(scoped(Statement::For,
                            turns(first, {{turn, pipeline.step}}, pipeline.step, lines.size()),
                            std::move(statement)));
    }
    for (Statement& statement : pipeline.readers) {
      for_each_access(statement, [&](Access& access) {
        for (const auto& [counter, stride] : access.moves)
          access.offset -= counter == turn ? early * stride : 0;
      });
    }
    body.push_back(
        scoped(Statement::For,
               turns(-early, {{turn, 1}, {plan::position_at(kTasks), -1}}, 1, pipeline.results),
               std::move(pipeline.readers)));
    return body;
  }

  // The name of the launch, and its cost.
  [[nodiscard]] Scope summary(const Pipeline& pipeline, Nest& origins) const {
    Scope scope{{.span = plan::Span::whole(pipeline.images), .parallel = true}, "lines of"};
    Small<int, 8> members(pipeline.members.begin(), pipeline.members.end());
    std::ranges::sort(members);
    for (const int position : members) {
      const Statement& member = program_.body[position];
      for (const int32_t origin : member.nest.origins) origins.add_origin(origin);
      if (member.gemm) {
        scope.flops += member.gemm->flops();
        scope.cycles += static_cast<double>(member.gemm->operands.points()) / target_.lanes() / 2;
      } else {
        scope.cycles += vectorize(member.nest, target_).cost;
      }
      const bool is_border =
          member.nest.points() < pipeline.images * pipeline.results * pipeline.pitch / 32;
      if (!is_border || !contains(writers_[pipeline.operand], position))
        scope.name += str(scope.name.ends_with("of") ? " " : ", ", describe(member));
    }
    return scope;
  }

  // The launch takes the place of the last member: no other statement reads what the rest write.
  void replace(Pipeline pipeline) {
    Nest origins;
    Scope images = summary(pipeline, origins);
    const int64_t early = ceil_div(pipeline.window.size() - pipeline.step, pipeline.step);
    const int64_t bytes = move_to_scratch(pipeline);
    Seq body = turn_of(pipeline, early);
    plan::Span turns = plan::Span::block_at(kTasks, pipeline.results + early);
    turns.begin.moves.push_back({plan::parity_at(kTasks), early});
    turns.end.offset = early;
    Statement tree = scoped(Statement::For, {{std::move(turns)}}, std::move(body));
    tree = scoped(Statement::Alloc, {.bytes = bytes}, std::move(tree));
    // Short tasks let the threads end together, and cost nothing while they follow one another.
    constexpr int64_t kTasksPerThread = 12;
    const int64_t block = std::max(
        ceil_div(pipeline.results, ceil_div(kTasksPerThread * target_.threads, pipeline.images)),
        early);
    tree = scoped(Statement::For, {{plan::Span::whole(pipeline.results), block, 1, 1, true}},
                  std::move(tree));
    tree = scoped(Statement::For, std::move(images), std::move(tree));
    tree.nest = std::move(origins);
    // An empty Par marks each place that is left over.
    for (const int position : pipeline.members) program_.body[position] = {.kind = Statement::Par};
    program_.body[std::ranges::max(pipeline.members)] = std::move(tree);
  }

  Program& program_;
  const Target& target_;
  std::vector<Small<int, 2>> readers_, writers_;  // Of each variable, as positions in the body.
};

}  // namespace

void buffer_lines(Program& program, const Target& target) { LineFuser(program, target).run(); }

}  // namespace lazuli::loops
