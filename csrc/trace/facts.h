// What is true of an ATen operator, and not told by its schema or its tags.
#pragma once

#include <cstdint>
#include <string_view>

namespace lazuli::trace {

enum Fact : uint32_t {
  // How it runs.
  kLibrary = 1 << 0,          // It is left to ATen on purpose.
  kShapeFromData = 1 << 1,    // The sizes of its results depend on data, without a tag to say so.
  kShapeFromMask = 1 << 2,    // They do only if an index is a mask, which the recorder sees.
  kNeverDraws = 1 << 3,       // It is tagged as random, but the CPU's kernel refuses to draw.
  kNeedsCpu = 1 << 4,         // Its composite kernel reads memory, or chooses a kernel by device.
  kRecordedInParts = 1 << 5,  // Its composite kernel is recorded, so that positions become offsets.
  kHostSizes = 1 << 6,        // Its second result holds sizes, and stays on the CPU.

  // What it reads and writes.
  kOverwrites = 1 << 7,         // In place, it writes all of `self` and reads none of it.
  kSamePoints = 1 << 8,         // Untagged, it reads each point only to write the same one.
  kUpdatesStatistics = 1 << 9,  // It writes its `running_` operands, unless it is not `training`.
  kDiagonalIsNumber = 1 << 10,  // Its `diagonal` changes values, but no layout and no error.

  // What a probe may shrink. Results must have only sizes that the call has, and the choice of
  // strides must not depend on how large those are.
  kAnySizes = 1 << 11,       // Every size.
  kAnyPlanes = 1 << 12,      // All but the last dimensions, which it pools, resizes or pads.
  kAnyButDim = 1 << 13,      // All but those that `dim` or `dims` names.
  kJoinsAlongDim = 1 << 14,  // Every size; along `dim`, the result has the sum of them.
  kAnyPositions = 1 << 15,   // All but the batch and the channels. `HxW` is their product.
  kConvolves = 1 << 16,      // None, but eager can be asked for the layout.
  kHasMeta = 1 << 17,        // None, but its meta kernel gives the same layouts and errors.

  // What matters to where a trace is cut.
  kMultiplies = 1 << 18,  // It is a GEMM, or has one: its operands have to be in memory.
  kSoftmax = 1 << 19,     // Its result may be attention's weights, which need not be stored.
  kLooksUp = 1 << 20,     // It reads some rows of its first operand.

  // What matters to a sharding.
  kShards = 1 << 21,  // It changes no value, but puts its trace on a mesh.
  kClones = 1 << 22,  // Its result takes that of its operand.
};

// For a family, such as "add" for all forms and overloads of aten::add.
uint32_t facts_of(std::string_view family);

}  // namespace lazuli::trace
