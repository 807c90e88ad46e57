// The fused optimizers, and the gradient scaler's helpers.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// One parameter's share of a call that takes lists.
class Update {
 public:
  Update(Call& c, int position) : c(c), position_(position) {
    c.set_common(*trace::ir_type(item("self").layout.dtype));
  }

  Value operator[](Name list) { return c.read(item(list)).to(widened(c.common())); }

  // A step whose gradients overflowed changes nothing.
  Value set(Name list, Value value) {
    c.write(item(list),
            c.has("found_inf") ? where(eq(scalar("found_inf"), 1), (*this)[list], value) : value);
    return value;
  }

  Value scalar(Name name) { return reshape(c.wide(name), {}); }
  Value precise(Name name) { return reshape(c.stored(name).to(DType::F64), {}); }
  [[nodiscard]] Value narrowed(Value x) const { return x.to(widened(c.common())); }
  Value step() { return reshape(c.read(item("state_steps")).to(DType::F64), {}); }
  bool is_zero(Name name) { return c.steady(name) == 0; }

  Value gradient() {
    Value grad = (*this)["grads"];
    if (c.has("grad_scale")) grad = set("grads", grad / scalar("grad_scale"));
    return c.flag("maximize") ? -grad : grad;
  }

  [[nodiscard]] const Argument& item(Name list) const { return c.signature[list].items[position_]; }

  Call& c;

 private:
  int position_;
};

void adam(Update u, bool decoupled_decay) {
  Value weight = u["self"];
  Value grad = u.gradient();
  const Value rate = u.precise("lr");
  if (!u.is_zero("weight_decay")) {
    if (decoupled_decay) {
      weight = weight * u.narrowed(1 - rate * u.precise("weight_decay"));
    } else {
      grad = grad + weight * u.scalar("weight_decay");
    }
  }
  const Value beta1 = u.precise("beta1");
  const Value beta2 = u.precise("beta2");
  const Value first = u.set("exp_avgs", lerp(u["exp_avgs"], grad, u.narrowed(1 - beta1)));
  Value second = u.set("exp_avg_sqs",
                       u["exp_avg_sqs"] * u.narrowed(beta2) + u.narrowed(1 - beta2) * grad * grad);
  if (u.c.flag("amsgrad")) second = u.set("max_exp_avg_sqs", maximum(u["max_exp_avg_sqs"], second));
  const Value step = u.step();
  const Value spread = sqrt(second) / u.narrowed(sqrt(1 - pow(beta2, step))) + u.scalar("eps");
  u.set("self", weight - u.narrowed(rate / (1 - pow(beta1, step))) * first / spread);
}

void adagrad(Update u) {
  Value grad = u.gradient();
  if (!u.is_zero("weight_decay")) grad = grad + u["self"] * u.scalar("weight_decay");
  const Value total = u.set("state_sums", u["state_sums"] + grad * grad);
  const Value rate = u.precise("lr") / (1 + (u.step() - 1) * u.precise("lr_decay"));
  u.set("self", u["self"] - u.narrowed(rate) * grad / (sqrt(total) + u.scalar("eps")));
}

void sgd(Update u) {
  Value grad = u.gradient();
  if (!u.is_zero("weight_decay")) grad = grad + u["self"] * u.scalar("weight_decay");
  if (!u.c.signature["momentum_buffer_list"].items.empty()) {
    const Value momentum = u.scalar("momentum");
    const Value velocity =
        u.set("momentum_buffer_list", u.c.flag("is_first_step")
                                          ? grad
                                          : u["momentum_buffer_list"] * momentum +
                                                grad * u.narrowed(1 - u.precise("dampening")));
    grad = u.c.flag("nesterov") ? grad + momentum * velocity : velocity;
  }
  u.set("self", u["self"] - grad * u.scalar("lr"));
}

}  // namespace

void add_optimizer(Registry& r) {
  const auto for_each_parameter = [&](const char* family, auto step) {
    r.add({family}, [step](Call& c) {
       for (int i = 0; i < length(c.signature["self"].items); ++i) step(Update(c, i));
       return Values();
     }).when([](const Signature& call) { return call.op->in_place; });
  };
  for_each_parameter("_fused_adam", [](const Update& u) { adam(u, false); });
  for_each_parameter("_fused_adamw", [](const Update& u) { adam(u, true); });
  for_each_parameter("_fused_adagrad", adagrad);
  for_each_parameter("_fused_sgd", sgd);
  for_each_parameter("_amp_foreach_non_finite_check_and_unscale", [](Update u) {
    const Value grad = u["self"];
    const Value overflowed = reshape(reduce(~(abs(grad) < kInfinity), Op::Max, all_dims(grad)), {});
    u.c.write(u.c.signature["found_inf"], where(overflowed, 1, u.c.stored("found_inf")));
    u.c.write(u.item("self"), grad * u.scalar("inv_scale"));
  });
  r.add({"_amp_update_scale"}, [](Call& c) {
     const Value overflowed = reshape(ne(c["found_inf"], 0), {});
     const Value streak = c.stored("growth_tracker") + 1;
     const Value grows = eq(streak, c.integer("growth_interval"));
     const Value grown = c["self"] * c.wide("scale_growth_factor");
     c.write(c.signature["growth_tracker"], where(overflowed | grows, 0, streak));
     return where(overflowed, c["self"] * c.wide("scale_backoff_factor"),
                  where(grows & ~isinf(grown), grown, c["self"]));
   }).when([](const Signature& call) { return call.op->in_place; });
}

}  // namespace lazuli::lower
