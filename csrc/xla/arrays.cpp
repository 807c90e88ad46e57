#include "xla/arrays.h"

#include "observe/metrics.h"

namespace lazuli::xla {

ArrayRef upload(ArrayType type, const char* data) {
  static auto& uploads = metrics::counter("xla_uploads");
  static auto& bytes = metrics::counter("xla_bytes_uploaded");
  ++uploads;
  bytes += type.bytes();
  return client->upload(type, data);
}

ArrayRef array_of(Residence& residence, ArrayType type) {
  ArrayRef array = std::dynamic_pointer_cast<Array>(residence.remote);
  if (array && array->type == type) return array;
  ArrayType elsewhere = type;
  elsewhere.is_everywhere = !type.is_everywhere;
  array = array && array->type == elsewhere ? client->move(*array) : nullptr;
  // One device borrows its copy, so that the others keep theirs.
  if (array && !type.is_everywhere) return array;
  if (!array) array = upload(type, residence.fetch());
  residence.remote = array;
  return array;
}

const ir::Sharding* sharding_of(const Residence& residence, const ir::Sharding* otherwise) {
  const auto* array = dynamic_cast<const Array*>(residence.remote.get());
  return array != nullptr ? array->type.sharding : otherwise;
}

}  // namespace lazuli::xla
