// Lazy arrays, and their views.
#pragma once

#include "loops/nest.h"

namespace lazuli::loops {

// An array that has not been computed yet: the last instruction gives an element. Each axis is
// a factor of one dimension, in order; a dimension of size 1 has no axis. With
// dimensions in factors, reshapes stay linear: no kernel ever divides an index.
//
// The views that return bool fail where that is not enough, and then leave the array as it was.
struct Expr : Nest {
  Dims shape;
  bool windowed = false;

  static Expr scalar_number(DType dtype, ir::Word word);
  static Expr strided(int variable, DType dtype, const Dims& shape, const Dims& strides);
  // Reads `access`, whose strides are along this array's axes.
  [[nodiscard]] Expr reading(const Access& access) const;

  [[nodiscard]] DType dtype() const { return code.back().dtype; }
  [[nodiscard]] int rank() const { return length(shape); }
  [[nodiscard]] int value() const { return length(code) - 1; }
  // Whether it only reads memory, through accesses[0].
  [[nodiscard]] bool is_stored() const { return code.size() == 1 && code[0].kind == Instr::Load; }
  [[nodiscard]] bool is_row_major() const;
  [[nodiscard]] int dim_of(int64_t axis) const { return roles[axis].dim; }
  // The number of axes that belong to the dimensions before `dim`.
  [[nodiscard]] int axes_before(int64_t dim) const;
  [[nodiscard]] Dims axes_of(int64_t dim) const;
  // Whether no dimension is in several factors.
  [[nodiscard]] bool is_whole() const { return std::ranges::adjacent_find(roles) == roles.end(); }
  // The strides of a stored, whole array, by dimension.
  [[nodiscard]] Dims dim_strides() const;

  // Makes an instruction the array's value.
  void yield(int instr);
  void convert(DType to);

  [[nodiscard]] bool reshape(const Dims& to);
  void permute(DimsRef order);
  void broadcast(const Dims& to);
  [[nodiscard]] bool slice(int64_t dim, int64_t start, int64_t size, int64_t step, int64_t param);
  [[nodiscard]] bool window(int64_t dim, int64_t size, int64_t step, int64_t dilation);

  // The order of the axes, outermost first, in which its largest operand lies in memory.
  [[nodiscard]] Dims natural_axis_order() const;
  // The same for whole dimensions.
  [[nodiscard]] Dims natural_dim_order() const;
  [[nodiscard]] Dims axis_order(DimsRef dim_order) const;
};

// Gives two arrays of one shape the same axes.
[[nodiscard]] bool align(Expr& a, Expr& b);

}  // namespace lazuli::loops
