// JITLink does the relocations, into a plain buffer. Kernels refer to their own constants relative
// to the instruction, so only the slots that hold addresses of library functions are left to fill.
#include <llvm/ExecutionEngine/JITLink/JITLink.h>

#include "base/error.h"
#include "cpu/codegen/emitter.h"
#include "cpu/jit/machine.h"

namespace lazuli::cpu {
namespace {

namespace jitlink = llvm::jitlink;
namespace orc = llvm::orc;
using Memory = jitlink::JITLinkMemoryManager;

// Where the image pretends to lie, and its imports. The latter are too far for the linker to turn a
// call through a slot into a direct one.
constexpr uint64_t kImageAddress = uint64_t{1} << 36;
constexpr uint64_t kImportAddress = uint64_t{1} << 44;

class FlatMemory final : public Memory {
 public:
  explicit FlatMemory(std::string& bytes) : bytes_(bytes) {}

  void allocate(const jitlink::JITLinkDylib* /*library*/, jitlink::LinkGraph& graph,
                OnAllocatedFunction done) override {
    jitlink::BasicLayout layout(graph);
    uint64_t size = 0;
    for (auto& [group, segment] : layout.segments()) {
      size = llvm::alignTo(size, segment.Alignment);
      segment.Addr = orc::ExecutorAddr(kImageAddress + size);
      size += segment.ContentSize + segment.ZeroFillSize;
    }
    bytes_.resize(size);
    for (auto& [group, segment] : layout.segments()) {
      segment.WorkingMem = bytes_.data() + (segment.Addr.getValue() - kImageAddress);
    }
    if (llvm::Error error = layout.apply()) {
      done(std::move(error));
    } else {
      done(std::make_unique<Nothing>());
    }
  }

  void deallocate(std::vector<FinalizedAlloc> /*all*/, OnDeallocatedFunction done) override {
    done(llvm::Error::success());
  }

 private:
  // The buffer is complete once it has been written.
  struct Nothing final : InFlightAlloc {
    void finalize(OnFinalizedFunction done) override { done(FinalizedAlloc()); }
    void abandon(OnAbandonedFunction done) override { done(llvm::Error::success()); }
  };

  std::string& bytes_;
};

// Every step answers at once, so the link is over when jitlink::link returns.
class Context final : public jitlink::JITLinkContext {
 public:
  Context(Memory& memory, plan::Image& image, std::string& failure)
      : JITLinkContext(nullptr), memory_(memory), image_(image), failure_(failure) {}

  Memory& getMemoryManager() override { return memory_; }
  void notifyFailed(llvm::Error error) override { failure_ = llvm::toString(std::move(error)); }
  void notifyFinalized(Memory::FinalizedAlloc /*nothing*/) override {}

  void lookup(const LookupMap& symbols,
              std::unique_ptr<jitlink::JITLinkAsyncLookupContinuation> next) override {
    jitlink::AsyncLookupResult found;
    for (const auto& entry : symbols) {
      found[entry.first] = {orc::ExecutorAddr(kImportAddress), llvm::JITSymbolFlags::Exported};
    }
    next->run(std::move(found));
  }

  llvm::Error notifyResolved(jitlink::LinkGraph& graph) override {
    const auto offset = [](orc::ExecutorAddr at) {
      return static_cast<int64_t>(at.getValue() - kImageAddress);
    };
    for (const jitlink::Symbol* symbol : graph.defined_symbols()) {
      if (symbol->hasName() && *symbol->getName() == kEntryName)
        image_.entry = offset(symbol->getAddress());
    }
    for (const jitlink::Block* block : graph.blocks()) {
      for (const jitlink::Edge& edge : block->edges()) {
        if (!edge.getTarget().isExternal()) continue;
        image_.imports.push_back(
            {offset(block->getFixupAddress(edge)), (*edge.getTarget().getName()).str()});
      }
    }
    return llvm::Error::success();
  }

 private:
  Memory& memory_;
  plan::Image& image_;
  std::string& failure_;
};

}  // namespace

plan::Image link(const std::string& object) {
  plan::Image image;
  std::string failure;
  FlatMemory memory(image.bytes);
  auto graph = jitlink::createLinkGraphFromObject({object, "kernel"},
                                                  std::make_shared<orc::SymbolStringPool>());
  if (graph) {
    jitlink::link(std::move(*graph), std::make_unique<Context>(memory, image, failure));
  } else {
    failure = llvm::toString(graph.takeError());
  }
  if (!failure.empty()) internal_error("LLVM: ", failure);
  return image;
}

}  // namespace lazuli::cpu
