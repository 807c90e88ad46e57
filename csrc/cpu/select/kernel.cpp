// The keys by which equal kernels are found.
#include "cpu/select/kernel.h"

#include <utility>

namespace lazuli::cpu {
namespace {

// At two bits each, beside the size and the step of their group.
constexpr int kStridesInAWord = 24;

void append_key(const KernelSpec& spec, Words& key) {
  const auto add = [&](auto... words) { (key.push_back(static_cast<int64_t>(words)), ...); };
  const auto add_tile = [&](const MicroKernel& tile) {
    add(tile.dtype, tile.b_dtype, tile.vectors, tile.paired, tile.fetches_ahead, tile.coding,
        tile.in_matrices, tile.block_words, tile.has_multipliers);
  };
  const auto add_instr = [&](const Instr& instr, int64_t group) {
    const auto [a, b, c] = instr.operands;
    add(instr.kind | static_cast<int>(instr.op) << 8 | static_cast<int>(instr.dtype) << 16 |
            int64_t{instr.access + 1} << 24 | group << 44,
        int64_t{a + 1} | int64_t{b + 1} << 20 | int64_t{c + 1} << 40);
    if (instr.kind == Instr::Constant) add(instr.word);
  };
  add(spec.index());
  if (const auto* tile = std::get_if<MicroKernel>(&spec)) {
    add_tile(*tile);
  } else if (const auto* block = std::get_if<FusedMicroKernel>(&spec)) {
    add_tile(block->tile);
    add(block->operands.size(), block->masks_last);
    for (const FusedMicroKernel::Operand& operand : block->operands)
      add(operand.is_sums, operand.row_table, operand.along_columns);
    for (const Instr& instr : block->code) add_instr(instr, 0);
  } else if (const auto* transpose = std::get_if<TransposeKernel>(&spec)) {
    add(transpose->element_bytes);
  } else if (const auto* few = std::get_if<AttentionKernel>(&spec)) {
    add(few->dtype, few->tile, few->has_slots, few->has_range, few->has_bias);
  } else if (const auto* encode = std::get_if<EncodeKernel>(&spec)) {
    add(encode->coding, encode->block, encode->bounds_sums);
  } else {
    const auto& loop = std::get<LoopKernel>(spec);
    add(loop.axes, loop.vector_axis, loop.columns_outside, loop.whole_vectors, loop.fetched_ahead,
        loop.groups.size(), loop.code.size());
    for (const LoopKernel::Group& group : loop.groups) {
      int64_t word = group.element_bytes | (group.step + 1) << 4;
      for (int axis = 0; axis < loop.axes; ++axis) {
        if (axis % kStridesInAWord == kStridesInAWord - 1) add(std::exchange(word, 0));
        word = word << 2 | group.strides[axis];
      }
      add(word);
    }
    add(loop.interleaved.size());
    for (const auto& stores : loop.interleaved) {
      add(stores.size());
      for (const int store : stores) add(store);
    }
    for (const Instr& instr : loop.code)
      add_instr(instr, instr.access < 0 ? 0 : loop.group_of_access[instr.access]);
  }
}

}  // namespace

int KernelTable::request(KernelSpec spec) {
  key_.clear();
  append_key(spec, key_);
  const auto [entry, is_new] = numbers_.try_emplace(key_, length(entries_));
  if (is_new) entries_.push_back({std::move(spec), key_});
  return entry->second;
}

}  // namespace lazuli::cpu
