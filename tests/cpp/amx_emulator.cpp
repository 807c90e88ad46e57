// The instructions that cpu/codegen/matrix_tile.cpp emits, for hosts that have AVX-512 but no AMX.
#include "amx_emulator.h"

#include <ucontext.h>

#include <array>
#include <bit>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace lazuli {

#ifdef __x86_64__
namespace {

constexpr int kTiles = 8, kMostRows = 16, kRowBytes = 64;
// The prefix that a VEX instruction implies.
enum Prefix : uint8_t { kNone, k66, kF3, kF2 };

struct Tile {
  int rows = 0, bytes = 0;
  std::array<std::array<uint8_t, kRowBytes>, kMostRows> data{};
};
thread_local std::array<Tile, kTiles> tiles;

void require(bool holds) {
  if (!holds) std::abort();
}

template <class T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

Tile& configured(int number) {
  require(number < kTiles && tiles[number].rows > 0 && tiles[number].bytes % 4 == 0);
  return tiles[number];
}

void configure(const uint8_t* shapes) {
  require(shapes[0] == 1);
  for (int64_t i = 0; i < kTiles; ++i) {
    const Tile& tile = tiles[i] = {shapes[48 + i], read<uint16_t>(shapes + 16 + 2 * i)};
    require(tile.rows <= kMostRows && tile.bytes <= kRowBytes &&
            (tile.rows > 0) == (tile.bytes > 0));
  }
}

// `add` gets a sum, and a word of each operand.
template <class Sum>
void multiply(Tile& c, const Tile& a, const Tile& b, const auto& add) {
  require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows);
  for (int row = 0; row < c.rows; ++row) {
    for (int column = 0; column < c.bytes; column += 4) {
      auto sum = read<Sum>(&c.data[row][column]);
      for (int64_t k = 0; k < b.rows; ++k) add(sum, &a.data[row][4 * k], &b.data[k][column]);
      std::memcpy(&c.data[row][column], &sum, 4);
    }
  }
}

float widened(const uint8_t* bf16) {
  return std::bit_cast<float>(uint32_t{read<uint16_t>(bf16)} << 16);
}

// A memory operand. Its index is the step between a tile's rows.
struct Memory {
  int64_t base = 0, index = 0;
};

Memory decode_memory(const uint8_t*& next, int extensions, int modrm, const greg_t* state) {
  constexpr std::array kRegisters{REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                  REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                  REG_R12, REG_R13, REG_R14, REG_R15};
  Memory memory;
  int base = modrm & 7;
  if (base == 4) {
    const int sib = *next++;
    const int index = (sib >> 3 & 7) | (extensions & 2) << 2;
    if (index != 4) memory.index = state[kRegisters[index]] << (sib >> 6);
    base = sib & 7;
  }
  const int mode = modrm >> 6;
  require(mode != 0 || base != 5);
  memory.base = state[kRegisters[base | (extensions & 1) << 3]];
  if (mode != 0) memory.base += mode == 1 ? read<int8_t>(next) : read<int32_t>(next);
  next += mode * mode;
  return memory;
}

void on_illegal_instruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  greg_t* state = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = std::bit_cast<const uint8_t*>(state[REG_RIP]);
  require(code[0] == 0xC4 && (code[1] & 0x1F) == 2);
  const int prefix = code[2] & 3;
  const int opcode = code[3];
  const int modrm = code[4];
  const int own = modrm >> 3 & 7;
  const uint8_t* next = code + 5;
  const bool has_memory = modrm < 0xC0;
  const Memory memory = has_memory ? decode_memory(next, ~code[1] >> 5, modrm, state) : Memory{};
  if (opcode == 0x49 && has_memory) {
    configure(std::bit_cast<const uint8_t*>(memory.base + memory.index));
  } else if (opcode == 0x49 && prefix == kNone) {
    tiles = {};
  } else if (opcode == 0x49) {
    configured(own).data = {};
  } else if (opcode == 0x4B) {
    Tile& tile = configured(own);
    for (int row = 0; row < tile.rows; ++row) {
      auto* there = std::bit_cast<uint8_t*>(memory.base + row * memory.index);
      uint8_t* here = tile.data[row].data();
      std::memcpy(prefix == kF3 ? there : here, prefix == kF3 ? here : there, tile.bytes);
    }
  } else {
    const Tile& a = configured(modrm & 7);
    const Tile& b = configured(~code[2] >> 3 & 15);
    const auto add_pairs = [](float& sum, const uint8_t* x, const uint8_t* y) {
      sum += widened(x) * widened(y) + widened(x + 2) * widened(y + 2);
    };
    const auto add_bytes = [&](uint32_t& sum, const uint8_t* x, const uint8_t* y) {
      for (int i = 0; i < 4; ++i)
        sum += (prefix == k66 ? x[i] : read<int8_t>(x + i)) * read<int8_t>(y + i);
    };
    require(opcode == 0x5C ? prefix == kF3 : opcode == 0x5E && (prefix == k66 || prefix == kF2));
    opcode == 0x5C ? multiply<float>(configured(own), a, b, add_pairs)
                   : multiply<uint32_t>(configured(own), a, b, add_bytes);
  }
  state[REG_RIP] = std::bit_cast<greg_t>(next);
}

}  // namespace

void emulate_amx() {
  struct sigaction action{};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}
#else
void emulate_amx() {}
#endif

}  // namespace lazuli
