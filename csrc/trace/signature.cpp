// Keeps one copy of each signature, so that equal calls compare by address.
#include "trace/signature.h"

#include <ATen/Context.h>

#include <utility>

#include "base/text.h"
#include "ir/graph.h"

namespace lazuli::trace {
namespace {

constexpr size_t kRecentSignatures = 4096;
constexpr int64_t kAllowsTf32 = 256;  // It shares a word with the default type.

// A signature is found for as long as anything holds it, since cached traces name it by address.
struct Table {
  struct Entry {
    std::weak_ptr<const Signature> signature;
    uint64_t kept_at = 0;
  };
  std::mutex mutex;
  std::unordered_map<Words, Entry, HashWords, EqualWords> entries;
  std::vector<SignatureRef> recent = std::vector<SignatureRef>(kRecentSignatures);  // A ring.
  uint64_t clock = 0;
  uint64_t next_sweep = 0;

  void keep(Entry& entry, const SignatureRef& signature) {
    entry.kept_at = ++clock;
    recent[clock % kRecentSignatures] = signature;
    if (clock < next_sweep) return;
    std::erase_if(entries, [](const auto& other) { return other.second.signature.expired(); });
    next_sweep = clock + std::max(entries.size(), kRecentSignatures) / 4;
  }
};

Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

class Decoder {
 public:
  Decoder(DimsRef words, Signature& signature) : words_(words), signature_(signature) {}

  [[nodiscard]] bool done() const { return words_.empty(); }

  void read(Argument& argument, bool written) {
    const int64_t header = take(1)[0];
    const int64_t count = header >> 16;
    argument.kind = static_cast<Argument::Kind>(header & 0xFF);
    argument.written = written;
    const auto dtype = static_cast<ScalarType>(header >> 8 & 0xFF);
    if (argument.kind == Argument::Tensor) {
      argument.layout = {dtype, take(count), take(count)};
      argument.tensor = length(signature_.tensors);
      argument.param = signature_.num_params++;
      signature_.tensors.push_back(&argument);
    } else if (argument.is_number()) {
      argument.is_unsigned = dtype == ScalarType::UInt64;
      argument.layout.dtype = argument.is_unsigned ? ScalarType::Long : dtype;
      argument.param = signature_.num_params++;
    } else if (argument.kind == Argument::Text) {
      for (const int64_t letter : take(count)) argument.text.push_back(static_cast<char>(letter));
    } else if (argument.kind >= Argument::Tensors) {
      argument.items.resize(count);
      for (Argument& item : argument.items) read(item, written);
    } else {
      argument.ints = take(count);
    }
  }

 private:
  Dims take(int64_t count) {
    Dims taken = to_dims(words_.first(count));
    words_ = words_.subspan(count);
    return taken;
  }

  DimsRef words_;
  Signature& signature_;
};

}  // namespace

std::optional<ir::DType> ir_type(ScalarType type) {
  switch (type) {
    case ScalarType::Bool: return ir::DType::Bool;
    case ScalarType::Byte: return ir::DType::U8;
    case ScalarType::Char: return ir::DType::I8;
    case ScalarType::Short: return ir::DType::I16;
    case ScalarType::Int: return ir::DType::I32;
    case ScalarType::Long: return ir::DType::I64;
    case ScalarType::Half: return ir::DType::F16;
    case ScalarType::BFloat16: return ir::DType::BF16;
    case ScalarType::Float: return ir::DType::F32;
    case ScalarType::Double: return ir::DType::F64;
    default: return std::nullopt;
  }
}

bool Layout::lies_as(const Layout& other) const {
  if (dtype != other.dtype || sizes != other.sizes) return false;
  for (int dim = 0; dim < rank(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != other.strides[dim]) return numel() == 0;
  }
  return true;
}

bool Signature::was_accepted(uint64_t number_classes) const {
  if (last_accepted_.load(std::memory_order_relaxed) == number_classes) return true;
  const std::scoped_lock lock(accepted_mutex_);
  return contains(accepted_, number_classes);
}

void Signature::note_accepted(uint64_t number_classes) const {
  constexpr size_t kMaxClasses = 64;  // The list is searched at every call.
  const std::scoped_lock lock(accepted_mutex_);
  if (accepted_.size() == kMaxClasses) accepted_.clear();
  accepted_.push_back(number_classes);
  last_accepted_.store(number_classes, std::memory_order_relaxed);
}

const Argument& Signature::operator[](std::string_view name) const {
  static const Argument none;
  for (int i = 0; i < length(arguments); ++i) {
    if (op->parameters[i].name == name && !op->parameters[i].is_out) return arguments[i];
  }
  return none;
}

std::string Signature::text() const {
  std::vector<std::string> types;
  types.reserve(tensors.size());
  for (const Argument* tensor : tensors) {
    types.push_back(ir::type_text(*ir_type(tensor->layout.dtype), tensor->layout.sizes));
  }
  return str(op->name, "(", join(types, ", "), ")");
}

bool SignatureKey::forget_idle_strides() {
  bool changed = false;
  for (int64_t at = 2; at < length(words);) {
    const auto kind = static_cast<Argument::Kind>(words[at] & 0xFF);
    const int64_t count = words[at++] >> 16;
    if (kind != Argument::Tensor) {
      at += kind < Argument::Tensors ? count : 0;
      continue;
    }
    for (int64_t dim = count - 1, reach = 1; dim >= 0; --dim) {
      const int64_t size = words[at + dim];
      int64_t& stride = words[at + count + dim];
      if (size == 1) changed |= std::exchange(stride, reach) != reach;
      reach = std::max(reach, size * stride);
    }
    at += 2 * count;
  }
  return changed;
}

std::shared_ptr<Signature> SignatureKey::decode() const {
  auto signature = std::make_shared<Signature>();
  signature->op = std::bit_cast<const Operator*>(words[0]);
  signature->default_dtype = static_cast<ScalarType>(words[1] % kAllowsTf32);
  signature->allows_tf32 = words[1] >= kAllowsTf32;
  signature->digest = hash_mix(std::hash<std::string>()(signature->op->name),
                               HashWords()(DimsRef(words).subspan(1)));
  signature->arguments.resize(signature->op->parameters.size());
  Decoder decoder(DimsRef(words).subspan(2), *signature);
  for (int i = 0; i < length(signature->arguments); ++i) {
    decoder.read(signature->arguments[i], signature->op->parameters[i].written);
  }
  if (const Argument& training = (*signature)["training"];
      signature->op->has(kUpdatesStatistics) && training.present() && training.ints[0] == 0) {
    for (int i = 0; i < length(signature->arguments); ++i) {
      signature->arguments[i].written = signature->op->parameters[i].is_out;
    }
  }
  const size_t tensors = signature->tensors.size();
  const int params = signature->num_params;
  while (!decoder.done()) {
    Argument result;
    decoder.read(result, false);
    signature->results.push_back(result.layout);
  }
  signature->tensors.resize(tensors);
  signature->num_params = params;
  return signature;
}

SignatureRef find_signature(const SignatureKey& key) {
  Table& t = table();
  const std::scoped_lock lock(t.mutex);
  const auto found = t.entries.find(DimsRef(key.words));
  SignatureRef signature = found != t.entries.end() ? found->second.signature.lock() : nullptr;
  if (signature && t.clock - found->second.kept_at > kRecentSignatures / 2) {
    t.keep(found->second, signature);
  }
  return signature;
}

SignatureRef add_signature(const SignatureKey& key, SignatureRef signature) {
  Table& t = table();
  const std::scoped_lock lock(t.mutex);
  Table::Entry& entry = t.entries[Words(key.words.begin(), key.words.end())];
  if (SignatureRef known = entry.signature.lock()) return known;
  entry.signature = signature;
  t.keep(entry, signature);
  return signature;
}

void SignatureKey::start(const Operator& op, ScalarType default_dtype) {
  const auto allows_tf32 = [] {
    const at::Float32Precision precision =
        at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
    return precision == at::Float32Precision::TF32 || precision == at::Float32Precision::BF16;
  };
  words.assign({reinterpret_cast<int64_t>(&op),
                static_cast<int64_t>(default_dtype) +
                    (op.has(kMultiplies) && allows_tf32() ? kAllowsTf32 : 0)});
}

}  // namespace lazuli::trace
