#include "cpu/codegen/jit.h"

#include <llvm/ExecutionEngine/Orc/AbsoluteSymbols.h>
#include <llvm/ExecutionEngine/Orc/ExecutionUtils.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>

#include "base/error.h"
#include "cpu/codegen/emitter.h"
#include "cpu/codegen/library.h"

namespace lazuli::cpu {
namespace {

namespace orc = llvm::orc;

void must(llvm::Error error) {
  if (error) internal_error("LLVM: ", llvm::toString(std::move(error)));
}

template <class T>
T must(llvm::Expected<T> result) {
  must(result.takeError());
  return std::move(*result);
}

const llvm::Target& native_target() {
  static const llvm::Target* const target = [] {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    // Kernels are emitted in their final form; strength reduction would only cost time.
    const std::array options{"lazuli", "-disable-lsr"};
    llvm::cl::ParseCommandLineOptions(2, options.data(), "", &llvm::nulls());
    std::string error;
    return llvm::TargetRegistry::lookupTarget(llvm::Triple(llvm::sys::getProcessTriple()), error);
  }();
  LAZULI_ASSERT(target != nullptr);
  return *target;
}

// A machine serves one thread at a time, and is dear to make.
llvm::TargetMachine& machine_for(const Target& target) {
  thread_local std::unique_ptr<llvm::TargetMachine> machine;
  if (!machine || machine->getTargetFeatureString() != target.features) {
    machine.reset(native_target().createTargetMachine(
        llvm::Triple(llvm::sys::getProcessTriple()), target.cpu, target.features, {},
        llvm::Reloc::PIC_, llvm::CodeModel::Small, llvm::CodeGenOptLevel::Less));
  }
  return *machine;
}

struct Linker {
  Linker()
      : session(must(orc::SelfExecutorProcessControl::Create())),
        layer(session),
        library(session.createBareJITDylib("library")) {
    orc::SymbolMap symbols;
    for (const auto& [name, address] : library_functions()) {
      symbols[session.intern(name)] = {orc::ExecutorAddr::fromPtr(address),
                                       llvm::JITSymbolFlags::Exported};
    }
    must(library.define(orc::absoluteSymbols(std::move(symbols))));
    library.addGenerator(must(orc::DynamicLibrarySearchGenerator::GetForCurrentProcess(0)));
  }

  std::mutex mutex;
  orc::ExecutionSession session;
  orc::ObjectLinkingLayer layer;
  orc::JITDylib& library;
  int64_t loaded = 0;
};

Linker& linker() {
  static auto* const instance = new Linker;
  return *instance;
}

}  // namespace

std::string compile_kernel(const KernelSpec& spec, const Target& target, Code form) {
  llvm::TargetMachine& machine = machine_for(target);
  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  llvm::Module module("kernel", context);
  module.setDataLayout(machine.createDataLayout());
  module.setTargetTriple(machine.getTargetTriple());
  std::visit([&](const auto& kernel) { emit_kernel(module, target, kernel); }, spec);

  // The code generator would abort the process on a malformed module.
  std::string problems;
  llvm::raw_string_ostream report(problems);
  if (llvm::verifyModule(module, &report)) internal_error("malformed kernel: ", problems);

  llvm::SmallString<0> code;
  llvm::raw_svector_ostream out(code);
  if (form == Code::LlvmIr) {
    module.print(out, nullptr);
  } else {
    using File = llvm::CodeGenFileType;
    llvm::legacy::PassManager passes;
    LAZULI_ASSERT(!machine.addPassesToEmitFile(
        passes, out, nullptr, form == Code::Object ? File::ObjectFile : File::AssemblyFile));
    passes.run(module);
  }
  return code.str().str();
}

std::shared_ptr<void> load_object(const std::string& object) {
  Linker& l = linker();
  std::unique_lock lock(l.mutex);
  orc::JITDylib& dylib = l.session.createBareJITDylib(std::to_string(l.loaded++));
  dylib.addToLinkOrder(l.library);
  must(l.layer.add(dylib, llvm::MemoryBuffer::getMemBufferCopy(object)));
  void* entry = must(l.session.lookup({&dylib}, kEntryName)).toPtr<void*>();
  lock.unlock();
  return {entry, [&l, &dylib](void*) {
            const std::scoped_lock unloading(l.mutex);
            llvm::consumeError(l.session.removeJITDylib(dylib));
          }};
}

}  // namespace lazuli::cpu
