// Shardings, and the collective of replicas.
#include "ir/custom_call.h"
#include "lower/helpers.h"
#include "lower/sharded_views.h"

namespace lazuli::lower {
namespace {

// It changes no value, so any other back end passes over it.
Value shard(Call& c) {
  const bool in_place = c.signature.op->in_place;
  if (!c.is_off_host) return in_place ? Value() : c.stored("self");
  const ir::Sharding wanted =
      sharding_from(c.result(), c.text("mesh"), c.text("axes"), c.ints("parts"));
  if (!in_place) {
    // A compiled function may go on with the operand, as it can in eager.
    const Argument& self = c.signature["self"];
    if (c.storage_of(self).is_made_as(self.layout)) c.storage_of(self).shard(self.layout, wanted);
    c.give(0, c.stored("self"));
  }
  c.result_storage(0).shard(c.result(), wanted);
  return {};
}

Value all_reduce(Call& c) {
  const Value x = flatten(c.stored("self"));
  const auto call = std::make_shared<ir::AllReduce>(static_cast<Op>(c.integer("combine")));
  return result(extern_call(c.graph, call, {x}, 1), 0, x.dtype(), x.shape());
}

}  // namespace

void add_distributed(Registry& r) {
  r.add({"shard"}, shard);
  r.add({"all_reduce"}, all_reduce);
}

}  // namespace lazuli::lower
