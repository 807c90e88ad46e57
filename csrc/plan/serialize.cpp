// One walk over a struct's `fields` serves both to write it and to read it.
#include <cstring>
#include <stdexcept>

#include "plan/plan.h"

namespace lazuli::plan {
namespace {

struct Writer {
  std::string bytes;

  void raw(const void* data, size_t size) { bytes.append(static_cast<const char*>(data), size); }
  static void expect(size_t /*items*/) {}
};

struct Reader {
  std::string_view bytes;

  void raw(void* data, size_t size) {
    expect(size);
    std::memcpy(data, bytes.data(), size);
    bytes.remove_prefix(size);
  }
  // Each item takes a byte or more, so a damaged count cannot ask for much memory.
  void expect(size_t items) const {
    if (items > bytes.size()) throw std::invalid_argument("lazuli: the plan ends too early");
  }
};

// Each overload changes its value only where the stream has supplied a different one.
template <class Stream>
struct Walk : Stream {
  template <class T>
  void operator()(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      this->raw(&value, sizeof(value));
    } else {
      std::apply([&](auto&... fields) { ((*this)(fields), ...); }, value.fields());
    }
  }

  void operator()(std::string& text) {
    resize(text);
    this->raw(text.data(), text.size());
  }

  template <class T>
  void operator()(std::vector<T>& items) {
    resize(items);
    for (T& item : items) (*this)(item);
  }

  template <class T>
  void operator()(std::optional<T>& item) {
    uint8_t present = item.has_value();
    (*this)(present);
    if (present != 0) (*this)(item ? *item : item.emplace());
  }

  template <class... Ts>
  void operator()(std::variant<Ts...>& item) {
    uint8_t index = item.index();
    (*this)(index);
    if (index >= sizeof...(Ts)) throw std::invalid_argument("lazuli: the plan has an unknown kind");
    if (index != item.index()) item = std::array{std::variant<Ts...>(Ts())...}[index];
    std::visit(*this, item);
  }

  void resize(auto& items) {
    uint64_t size = items.size();
    (*this)(size);
    this->expect(size);
    if (size != items.size()) items.resize(size);
  }
};

}  // namespace

template <class T>
std::string serialize(const T& value) {
  Walk<Writer> walk;
  walk(const_cast<T&>(value));
  return std::move(walk.bytes);
}

template <class T>
T deserialize(std::string_view bytes) {
  Walk<Reader> walk{{bytes}};
  T value;
  walk(value);
  if (!walk.bytes.empty()) throw std::invalid_argument("lazuli: bytes follow the plan");
  return value;
}

template std::string serialize(const Bundle&);
template std::string serialize(const Image&);
template Bundle deserialize(std::string_view);
template Image deserialize(std::string_view);

}  // namespace lazuli::plan
