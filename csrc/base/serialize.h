// Structs as bytes. Packages and the disk cache are stored so.
//
// An integer takes seven bits a byte, with its sign in the lowest bit. A list and a string start
// with their length, and a variant with its index. A struct is stored in one of two ways, and in
// both, a member that the bytes lack keeps its default:
// - If it has `fields()`, as their number and then each in turn. So a new one goes last.
// - If there is a `describe(visitor, struct)`, as in Protocol Buffers: each member after its tag,
// in
//   rising order, and then a 0. The struct may then change as it likes, while the tags keep their
//   meanings.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

namespace lazuli {

struct Malformed : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The bytes hold a field or a kind that this release does not know.
struct FromLaterRelease : Malformed {
  FromLaterRelease() : Malformed("it uses something that only a later release knows") {}
};

class Writer {
 public:
  template <class T>
  void operator()(const T& value) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const auto word = static_cast<int64_t>(value);
      uint64_t rest = static_cast<uint64_t>(word) << 1 ^ static_cast<uint64_t>(word >> 63);
      for (; rest >= 0x80; rest >>= 7) bytes += static_cast<char>(rest | 0x80);
      bytes += static_cast<char>(rest);
    } else if constexpr (requires(T& t) { t.fields(); }) {
      std::apply([&](const auto&... fields) { (*this)(sizeof...(fields)), ((*this)(fields), ...); },
                 const_cast<T&>(value).fields());
    } else {
      describe(*this, const_cast<T&>(value));
      (*this)(0);
    }
  }

  template <class T>
  void member(int tag, const T& value) {
    if constexpr (requires { value.empty(); }) {
      if (value.empty()) return;
    }
    (*this)(tag);
    (*this)(value);
  }

  // Each kind of a variant has a tag of its own.
  template <class Kind>
  void kind(int tag, const auto& item) {
    if (const Kind* held = std::get_if<Kind>(&item)) (*this)(tag), (*this)(*held);
  }

  void operator()(const std::string& text) {
    (*this)(text.size());
    bytes += text;
  }

  template <class T>
  void operator()(const std::vector<T>& items) {
    (*this)(items.size());
    for (const T& item : items) (*this)(item);
  }

  template <class T>
  void operator()(const std::optional<T>& item) {
    (*this)(item.has_value());
    if (item) (*this)(*item);
  }

  template <class... Ts>
  void operator()(const std::variant<Ts...>& item) {
    (*this)(item.index());
    std::visit(*this, item);
  }

  std::string bytes;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <class T>
  void operator()(T& value) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const int64_t word = integer();
      value = static_cast<T>(word);
      if (static_cast<int64_t>(value) != word) throw Malformed("a number is out of range");
    } else if constexpr (requires { value.fields(); }) {
      auto fields = value.fields();
      int64_t left = count();
      if (left > std::tuple_size_v<decltype(fields)>) throw FromLaterRelease();
      std::apply([&](auto&... field) { ((left-- > 0 ? (*this)(field) : void()), ...); }, fields);
    } else {
      // Trees are read by recursion. A tensor's rank bounds those that Lazuli writes, far below
      // this.
      constexpr int kDeepest = 512;
      if (++depth_ > kDeepest) throw Malformed("a tree does not end");
      tag_ = integer();
      describe(*this, value);
      if (tag_ != 0) throw FromLaterRelease();
      --depth_;
    }
  }

  void member(int tag, auto& value) {
    if (tag != tag_) return;
    (*this)(value);
    tag_ = integer();
  }

  template <class Kind>
  void kind(int tag, auto& item) {
    if (tag == tag_) member(tag, item.template emplace<Kind>(Kind()));
  }

  void operator()(std::string& text) {
    const int64_t size = count();
    text = bytes_.substr(0, size);
    bytes_.remove_prefix(size);
  }

  template <class T>
  void operator()(std::vector<T>& items) {
    int64_t left = count();
    items.clear();
    // A damaged count of large structs must not ask for much memory.
    if constexpr (std::is_scalar_v<T>) items.reserve(left);
    while (left-- > 0) (*this)(items.emplace_back());
  }

  template <class T>
  void operator()(std::optional<T>& item) {
    bool present = false;
    (*this)(present);
    if (present) (*this)(item.emplace(T()));
  }

  template <class... Ts>
  void operator()(std::variant<Ts...>& item) {
    const auto index = static_cast<uint64_t>(integer());
    if (index >= sizeof...(Ts)) throw FromLaterRelease();
    uint64_t kind = 0;
    ((kind++ == index ? (*this)(item.template emplace<Ts>()) : void()), ...);
  }

  [[nodiscard]] bool is_done() const { return bytes_.empty(); }

 private:
  int64_t integer() {
    uint64_t word = 0;
    for (int shift = 0; shift < 64 && !bytes_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(bytes_.front());
      bytes_.remove_prefix(1);
      word |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return static_cast<int64_t>(word >> 1 ^ -(word & 1));
    }
    throw Malformed("a number does not end");
  }

  // Of things that each take a byte or more.
  int64_t count() {
    const int64_t items = integer();
    if (items < 0 || items > std::ssize(bytes_)) throw Malformed("a list ends too early");
    return items;
  }

  std::string_view bytes_;
  int64_t tag_ = 0;  // Of the next member.
  int depth_ = 0;
};

template <class T>
std::string serialize(const T& value) {
  Writer writer;
  writer(value);
  return std::move(writer.bytes);
}

// Throws Malformed.
template <class T>
T deserialize(std::string_view bytes) {
  Reader reader(bytes);
  T value{};
  reader(value);
  if (!reader.is_done()) throw Malformed("bytes follow the end");
  return value;
}

}  // namespace lazuli
