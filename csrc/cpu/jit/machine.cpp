// Runs LLVM's code generator on one kernel.
#include "cpu/jit/machine.h"

#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>

#include "base/error.h"
#include "cpu/codegen/emitter.h"

namespace lazuli::cpu {
namespace {

const llvm::Target& generator_for(const llvm::Triple& triple) {
  [[maybe_unused]] static const bool ready = [] {
    for (const auto initialize :
         {LLVMInitializeX86TargetInfo, LLVMInitializeX86Target, LLVMInitializeX86TargetMC,
          LLVMInitializeX86AsmPrinter, LLVMInitializeAArch64TargetInfo, LLVMInitializeAArch64Target,
          LLVMInitializeAArch64TargetMC, LLVMInitializeAArch64AsmPrinter}) {
      initialize();
    }
    // Kernels are emitted in their final form; strength reduction would only cost time, and
    // reassociating a tile's integer sums makes them spill.
    const std::array options{"lazuli", "-disable-lsr", "-x86-machine-combiner=false"};
    return llvm::cl::ParseCommandLineOptions(options.size(), options.data(), "", &llvm::nulls());
  }();
  std::string error;
  const llvm::Target* generator = llvm::TargetRegistry::lookupTarget(triple, error);
  if (generator == nullptr) internal_error("LLVM: ", error);
  return *generator;
}

// A machine serves one thread at a time, and is dear to make.
llvm::TargetMachine& machine_for(const Target& target) {
  thread_local std::unique_ptr<llvm::TargetMachine> machine;
  // No two architectures share a feature, and only the host's list says what it lacks.
  if (machine && machine->getTargetFeatureString() == target.features) return *machine;
  const bool is_host = target.architecture.empty();
  const llvm::Triple triple(is_host ? llvm::sys::getProcessTriple()
                                    : target.architecture + "-unknown-linux-gnu");
  const char* baseline = triple.isX86() ? "x86-64" : "generic";
  machine.reset(generator_for(triple).createTargetMachine(
      triple, is_host ? target.cpu : baseline, target.features, {}, llvm::Reloc::PIC_,
      llvm::CodeModel::Small, llvm::CodeGenOptLevel::Less));
  return *machine;
}

}  // namespace

std::string compile_kernel(const KernelSpec& spec, const Target& target, Form form) {
  llvm::TargetMachine& machine = machine_for(target);
  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  llvm::Module module("kernel", context);
  module.setDataLayout(machine.createDataLayout());
  module.setTargetTriple(machine.getTargetTriple());
  std::visit([&](const auto& kernel) { emit_kernel(module, target, kernel); }, spec);
  if (!target.architecture.empty())
    module.getFunction(kEntryName)->addFnAttr("tune-cpu", target.cpu);

  // The code generator would abort the process on a malformed module.
  std::string problems;
  llvm::raw_string_ostream report(problems);
  if (llvm::verifyModule(module, &report)) internal_error("malformed kernel: ", problems);

  llvm::SmallString<0> code;
  llvm::raw_svector_ostream out(code);
  if (form == Form::LlvmIr) {
    module.print(out, nullptr);
  } else {
    using File = llvm::CodeGenFileType;
    llvm::legacy::PassManager passes;
    LAZULI_ASSERT(!machine.addPassesToEmitFile(
        passes, out, nullptr, form == Form::Object ? File::ObjectFile : File::AssemblyFile));
    passes.run(module);
  }
  return code.str().str();
}

}  // namespace lazuli::cpu
