// Fusion. A new statement joins one that writes, or also reads, one of its operands, if their loops
// can be lined up so that each point reads only what the same point writes.
#include <utility>

#include "base/memory.h"
#include "loops/stages.h"
#include "loops/tuning.h"

namespace lazuli::loops {
namespace {

// Beyond these a kernel spills registers, and is slow to compile and unlikely to be shared.
constexpr size_t kMaxInstructions = 96;
constexpr size_t kMaxAccesses = 28;
// A later pass over a row finds it in cache only if the row is short enough.
constexpr int64_t kMaxRowRevisited = 1 << 17;
// Keeps fusion linear in the program. A host with more followers is long out of the cache anyway.
constexpr int kMaxStatementsSearched = 256;
// Enough for the pieces of a padded array.
constexpr size_t kMaxDirectWriters = 12;

void sort_latest_first(Small<int>& statements) {
  std::ranges::sort(statements, std::greater());
  statements.erase(std::ranges::unique(statements).begin(), statements.end());
}

// Gives `guest` the axes of `host`, such that the two given accesses coincide.
bool line_up(Nest& host, int host_access, Nest& guest, int guest_access, bool host_reduces) {
  if (guest.points() != host.points()) {
    // The guest may be the work done once for each row.
    if (!host_reduces || guest.points() != host.extent_of(kOuter) ||
        contains(guest.roles, kReduced)) {
      return false;
    }
    guest.insert_axis(guest.axes(), host.extent_of(kReduced), kReduced);
  }
  Dims host_axes = stride_order(host.accesses[host_access].strides);
  Dims guest_axes = stride_order(guest.accesses[guest_access].strides);
  if (!refine(host, host_axes, guest, guest_axes)) return false;
  guest.reorder_axes(pick(guest_axes, inverse(host_axes)));
  return guest.accesses[guest_access].same_place(host.accesses[host_access]);
}

// Of one variable, among the statements of one body.
struct Users {
  Small<int, 2> writers;
  int last_reader = -1;
  int joined = -1;  // An empty statement that waits for all its writers so far, or -1.
};

bool reads_only_own_point(const Nest& host, const Nest& guest, const std::vector<Users>& users) {
  for (const Access& read : guest.accesses) {
    for (const Access& write : host.accesses) {
      if (read.written || !write.written || read.variable != write.variable) continue;
      const bool one_piece = users[read.variable].writers.size() == 1;
      if (!one_piece || !read.same_place(write)) return false;
    }
  }
  return true;
}

// An epilogue's vectors run along the columns, whatever suits the guest.
bool suits_epilogue(const Nest& host, const Nest& guest) {
  if (contains(guest.roles, kReduced) || std::ranges::count(host.roles, kColumn) != 1) return false;
  const int column = host.axes() - 1;
  // One operand may be transposed on the way. With more, a kernel of its own streams them better.
  int transposed = 0;
  for (const Nest* nest : {&host, &guest}) {
    for (const Access& access : nest->accesses) {
      const int64_t stride = access.strides[column];
      if (!access.is_memory() || stride == 1 || (stride == 0 && !access.indirect)) continue;
      const bool forwarded =
          nest == &guest && !access.written &&
          std::ranges::count(host.accesses, access.variable, &Access::variable) > 0;
      if (forwarded) continue;
      if (column == 0 || access.strides[column - 1] != 1 || access.indirect || ++transposed > 1) {
        return false;
      }
    }
  }
  return true;
}

// Takes the statements in the order in which they were built.
class Fuser {
 public:
  Fuser(size_t statements, std::vector<Users>& users, const Target& target)
      : target_(target), users_(users) {
    memory::reserve(done_, statements);
  }

  // What is computed for a check must not come to wait for a write to an input, which has to wait
  // for all checks. So it joins no other reader of its operand, and takes on no new dependence.
  void add(Statement statement, bool is_checked) {
    for (int& earlier : statement.after) earlier = placed_[earlier];
    statement.for_each_use([&](int variable, bool written) {
      // Pieces of one variable do not wait for each other, but an update waits for what it updates.
      if (!written || statement.ordered) wait_for_writers(statement, variable);
    });
    sort_latest_first(statement.after);
    Small<int, 8> hosts;
    if (statement.kind == Statement::Loop && !statement.ordered) {
      hosts.append(statement.after.begin(), statement.after.end());
      for (const Access& read : statement.nest.accesses) {
        if (read.variable < 0 || read.written || is_checked) continue;
        const int sibling = users_[read.variable].last_reader;
        const bool large = statement.nest.reach(read) == statement.nest.points();
        if (sibling >= 0 && large && !contains(hosts, sibling)) hosts.push_back(sibling);
      }
    }
    const auto* host = std::ranges::find_if(hosts, [&](int at) { return try_fuse(at, statement); });
    placed_.push_back(host != hosts.end() ? *host : append(std::move(statement)));
    if (is_checked) checked_[placed_.back()] = true;
  }

  Seq finish() { return std::move(done_); }

 private:
  // Many readers of many pieces wait through one statement, so that the edges stay few.
  void wait_for_writers(Statement& statement, int variable) {
    const Small<int, 2>& writers = users_[variable].writers;
    if (writers.size() <= kMaxDirectWriters) {
      statement.after.append(writers.begin(), writers.end());
      return;
    }
    if (users_[variable].joined < 0) {
      Statement join{.ordered = true, .after = {writers.begin(), writers.end()}};
      sort_latest_first(join.after);
      users_[variable].joined = append(std::move(join));
    }
    statement.after.push_back(users_[variable].joined);
  }

  // Whether `statement` needs, through some other statement, the results of `earlier`.
  bool waits_for(const Statement& statement, int earlier) {
    ++searches_;
    Small<int, 32> reached{earlier};
    for (int i = 0; i < length(reached); ++i) {
      for (const int next : followers_[reached[i]]) {
        if (std::exchange(searched_[next], searches_) == searches_) continue;
        if (contains(statement.after, next) || length(reached) > kMaxStatementsSearched)
          return true;
        reached.push_back(next);
      }
    }
    return false;
  }

  bool try_fuse(int into, const Statement& statement) {
    Statement& host = done_[into];
    const auto is_new = [&](int earlier) {
      return earlier != into && !contains(host.after, earlier);
    };
    if (checked_[into] && std::ranges::any_of(statement.after, is_new)) return false;
    // A scan keeps its order if it only takes on work that is done at each point.
    const bool host_scans = std::ranges::count(host.nest.code, Instr::Scan, &Instr::kind) > 0;
    if (host_scans && (contains(statement.nest.roles, kReduced) ||
                       statement.nest.points() != host.nest.points())) {
      return false;
    }
    if ((host.ordered && !host_scans) || !host.has_code() ||
        host.nest.code.size() + statement.nest.code.size() > kMaxInstructions ||
        host.nest.accesses.size() + statement.nest.accesses.size() > kMaxAccesses) {
      return false;
    }
    const bool host_reduces = host.kind == Statement::Loop && contains(host.nest.roles, kReduced);
    const bool guest_reduces = contains(statement.nest.roles, kReduced);
    if (host.nest.points() != statement.nest.points() &&
        !(host_reduces && host.nest.extent_of(kOuter) == statement.nest.points())) {
      return false;
    }

    // The loops are lined up by the largest access to a common variable.
    int host_anchor = -1;
    int guest_anchor = -1;
    int64_t most = 0;
    for (int g = 0; g < length(statement.nest.accesses); ++g) {
      const Access& read = statement.nest.accesses[g];
      if (read.variable < 0 || read.written || read.indirect) continue;
      for (int h = 0; h < length(host.nest.accesses); ++h) {
        const Access& other = host.nest.accesses[h];
        if (other.variable != read.variable || other.offset != read.offset || other.indirect)
          continue;
        const int64_t size = statement.nest.reach(read);
        if (size != host.nest.reach(other) || size <= most) continue;
        std::tie(most, host_anchor, guest_anchor) = std::tuple(size, h, g);
      }
    }
    if (host_anchor < 0 || waits_for(statement, into)) return false;

    Nest fused = host.nest;
    Nest guest = statement.nest;
    if (!line_up(fused, host_anchor, guest, guest_anchor, host_reduces) ||
        !reads_only_own_point(fused, guest, users_)) {
      return false;
    }
    if (host_scans && std::ranges::count(fused.roles, kReduced) != 1) return false;
    if (host.kind == Statement::Gemm) {
      if (!suits_epilogue(fused, guest)) return false;
    } else if (contains(guest.roles, kReduced)) {
      if (host_reduces && guest.roles != fused.roles) return false;
      fused.roles = guest.roles;
    }
    fused.append(guest, true);
    if (host.kind == Statement::Loop && (host_reduces || guest_reduces)) {
      if (host_reduces && !host_scans && contains(statement.after, into) &&
          fused.extent_of(kReduced) > kMaxRowRevisited &&
          statement.nest.points() == fused.points()) {
        return false;
      }
      // Fused code that needs gathers, where the two apart did not, is a loss.
      const double apart =
          vectorize(host.nest, target_).cost + vectorize(statement.nest, target_).cost;
      if (vectorize(fused, target_).cost > 1.5 * apart) return false;
    }
    host.nest = std::move(fused);
    link(into, statement);
    return true;
  }

  // Notes that the statement at `position` now does the work of `statement`.
  void link(int position, const Statement& statement) {
    Small<int>& after = done_[position].after;
    const bool is_host = &after == &statement.after;
    for (const int earlier : statement.after) {
      if (!is_host && (earlier == position || contains(after, earlier))) continue;
      if (!is_host) after.push_back(earlier);
      followers_[earlier].push_back(position);
    }
    statement.for_each_use([&](int variable, bool written) {
      if (written) {
        users_[variable].writers.push_back(position);
        users_[variable].joined = -1;
      } else {
        users_[variable].last_reader = position;
      }
    });
  }

  int append(Statement statement) {
    done_.push_back(std::move(statement));
    followers_.emplace_back();
    searched_.push_back(0);
    checked_.push_back(false);
    link(length(done_) - 1, done_.back());
    return length(done_) - 1;
  }

  const Target& target_;
  std::vector<Users>& users_;
  Seq done_;
  std::vector<int> placed_;            // Where in `done_` each statement that was added is.
  std::vector<Small<int>> followers_;  // For each statement, those that must come after it.
  std::vector<int> searched_;          // For each statement, the last search that reached it.
  std::vector<bool> checked_;
  int searches_ = 0;
};

void count_readers(const Statement& statement, int change, std::vector<int>& readers) {
  statement.for_each_use([&](int variable, bool written) {
    if (!written) readers[variable] += change;
  });
}

// Fusion leaves the stores of values that are now passed in registers.
void drop_unread_stores(const Program& program, Seq& body, std::vector<int>& readers) {
  for (Statement& statement : reversed(body)) {
    statement.for_each_body([&](Seq& inner) { drop_unread_stores(program, inner, readers); });
    if (!statement.has_code()) continue;
    count_readers(statement, -1, readers);
    bool stores = false;
    for (Instr& instr : statement.nest.code) {
      if (instr.kind != Instr::Store) continue;
      const int variable = statement.nest.accesses[instr.access].variable;
      if (readers[variable] == 0 && program.variables[variable].home == Variable::Nowhere) {
        instr = {.kind = Instr::Constant};
      } else {
        stores = true;
      }
    }
    if (stores) {
      statement.nest.remove_dead_code();
    } else {
      statement = {.after = std::move(statement.after)};
    }
    count_readers(statement, 1, readers);
  }
}

// It finds `users` empty, and leaves them so.
void fuse_body(Seq& body, std::vector<Users>& users, const Target& target) {
  for (Statement& statement : body)
    statement.for_each_body([&](Seq& inner) { fuse_body(inner, users, target); });
  Fuser fuser(body.size(), users, target);
  for (int i = 0; i < length(body); ++i) {
    const bool is_checked = i + 1 < length(body) && body[i + 1].kind == Statement::Check;
    fuser.add(std::move(body[i]), is_checked);
  }
  body = fuser.finish();
  for (const Statement& statement : body)
    statement.for_each_use([&](int variable, bool /*written*/) { users[variable] = {}; });
}

}  // namespace

void fuse(Program& program, const Target& target) {
  std::vector<Users> users(program.variables.size());
  fuse_body(program.body, users, target);
  std::vector<int> readers(program.variables.size());
  for (const Statement& statement : program.body) count_readers(statement, 1, readers);
  drop_unread_stores(program, program.body, readers);
}

}  // namespace lazuli::loops
