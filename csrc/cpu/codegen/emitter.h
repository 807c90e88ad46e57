// The tools that all kernels are emitted with.
#pragma once

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include "cpu/select/kernel.h"

namespace lazuli::cpu {

constexpr const char* kEntryName = "kernel";

// An IRBuilder inside a kernel's one function. No optimizer runs afterwards: what is emitted is
// what executes. A value is a scalar when all lanes agree, and a vector otherwise.
class Emitter : public llvm::IRBuilder<> {
 public:
  using Value = llvm::Value;
  using Values = Small<Value*, 8>;

  // Each letter of `parameters` is p for a pointer or i for a 64-bit integer.
  Emitter(llvm::Module& module, const Target& target, std::string_view parameters);

  const Target& target;

  Value* argument(int i) { return function_->getArg(i); }
  Value* integer(int64_t value) { return getInt64(value); }
  Value* at(Value* address, Value* bytes) { return CreateGEP(getInt8Ty(), address, bytes); }
  Value* at(Value* address, int64_t bytes) { return at(address, integer(bytes)); }
  // The i-th 8-byte word of an array.
  Value* word(Value* array, int64_t i, llvm::Type* type = nullptr);
  Value* smaller(Value* a, Value* b) { return CreateBinaryIntrinsic(llvm::Intrinsic::smin, a, b); }
  Value* stack_slot(llvm::Type* type);

  // How a type is held in a register; 16-bit floats are their bits. One lane is a scalar.
  llvm::Type* type_of(DType dtype, int lanes = 1);
  static int lanes_of(Value* value);
  Value* splat(Value* value, int lanes);
  Value* lane_numbers(llvm::Type* element, int lanes);
  Value* first_lanes(Value* count, int lanes);
  Value* constant(DType dtype, ir::Word word);

  // `address` is one pointer to adjacent elements, or a vector of pointers. `mask` may be null.
  Value* load(DType dtype, int lanes, Value* address, Value* mask = nullptr);
  // Into the second-level cache. Any address will do.
  void prefetch(llvm::Value* address);
  void store(DType dtype, Value* value, Value* address, Value* mask = nullptr);

  using Body = llvm::function_ref<Values(Value* i, const Values& carried)>;
  Values loop(Value* begin, Value* end, int64_t step, const Values& initial, Body body);
  // Covers [begin, end) in vectors. The mask is null where every lane is inside.
  using MaskedBody = llvm::function_ref<Values(Value* i, Value* mask, const Values& carried)>;
  Values vector_loop(Value* begin, Value* end, int lanes, const Values& initial, MaskedBody body);
  Values branch(Value* condition, llvm::function_ref<Values()> then,
                llvm::function_ref<Values()> otherwise);
  // Runs `body(n)` for the n in [1, most] that `count` equals.
  void for_count(Value* count, int most, llvm::function_ref<void(int)> body);

 private:
  llvm::BasicBlock* new_block() { return llvm::BasicBlock::Create(getContext(), "", function_); }

  llvm::Function* function_;
};

// The meaning given in ir/scalar.h. `operand_type` is that of the last operand.
llvm::Value* emit_scalar(Emitter& e, Op op, DType dtype, DType operand_type,
                         Emitter::Values operands);
llvm::Value* emit_convert(Emitter& e, llvm::Value* value, DType from, DType to);
// Combines the lanes of a vector by Add, Mul, Min or Max.
llvm::Value* emit_across_lanes(Emitter& e, Op combine, DType dtype, llvm::Value* vector);
llvm::Value* emit_math(Emitter& e, Op op, DType dtype, const Emitter::Values& operands);
// library.cpp: a function of floats, from SLEEF if the target has it, or else from the C library.
llvm::Value* emit_library_call(Emitter& e, Op op, DType dtype, const Emitter::Values& operands);
// What `usual` emits; or, if any lane of `rare` is set, the C library's function.
llvm::Value* emit_unless_any(Emitter& e, llvm::Value* rare, Op op, DType dtype,
                             const Emitter::Values& operands,
                             llvm::function_ref<llvm::Value*()> usual);
// Combines each lane with `before` and the lanes before it; by halves, unless `in_order`.
llvm::Value* emit_scan_of_lanes(Emitter& e, Op combine, DType dtype, llvm::Value* before,
                                llvm::Value* vector, bool in_order);

// lanes.cpp. A mask may be null; otherwise its first lanes are set.
llvm::Value* emit_gather(Emitter& e, DType dtype, llvm::Value* addresses, llvm::Value* mask);
void emit_scatter(Emitter& e, llvm::Value* vector, llvm::Value* addresses, llvm::Value* mask);
// A plain load wherever the addresses turn out to be adjacent, as inside a padded row.
llvm::Value* emit_gather_of_runs(Emitter& e, DType dtype, llvm::Value* addresses,
                                 llvm::Value* mask);
// The lanes lie a short step apart. These touch nothing beyond the last lane that is wanted.
llvm::Value* emit_stepped_load(Emitter& e, DType dtype, int lanes, llvm::Value* first, int step,
                               llvm::Value* mask);
void emit_stepped_store(Emitter& e, DType dtype, llvm::Value* vector, llvm::Value* first, int step,
                        llvm::Value* mask);
// Stores the first lanes of all parts, then their second lanes, and so on.
void emit_interleaved_store(Emitter& e, DType dtype, const Emitter::Values& parts,
                            llvm::Value* first, llvm::Value* mask);

void emit_kernel(llvm::Module& module, const Target& target, const LoopKernel& kernel);
void emit_kernel(llvm::Module& module, const Target& target, const MicroKernel& kernel);
void emit_kernel(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel);
void emit_kernel(llvm::Module& module, const Target& target, const TransposeKernel& kernel);
void emit_kernel(llvm::Module& module, const Target& target, const AttentionKernel& kernel);
void emit_kernel(llvm::Module& module, const Target& target, const EncodeKernel& kernel);

}  // namespace lazuli::cpu
