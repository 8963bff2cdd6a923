#include "emit/parameters.h"

#include <algorithm>

#include "ir/types.h"

namespace epifuse {

std::string Parameters::add(Field field) {
  std::string expression = "p." + field.parameter.name;
  if (by_name_.try_emplace(field.parameter.name, fields_.size()).second) fields_.push_back(std::move(field));
  return expression;
}

std::string Parameters::count(const std::string& name, std::int64_t value) {
  return add({"u32", 4, {name, 0, static_cast<std::int32_t>(value)}});
}

std::string Parameters::wide(const std::string& name, std::int64_t value) { return add({"i64", 8, {name, 0, value}}); }

std::string Parameters::pointer(const std::string& name, std::string_view pointee, const Address& address) {
  return add({fmt::format("{}*", pointee), 8, {name, 0, address}});
}

std::string Parameters::map(const std::string& name, const TensorMapSpec& spec) {
  return add({"TensorMap", 128, {name, 0, spec}});
}

std::string Parameters::number(int index, DType dtype) {
  const std::string type(cuda_type(dtype));
  return add({type, bytes_of(dtype), {fmt::format("number{}_{}", index, type), 0, NumberSpec{index, dtype}}});
}

void Parameters::finish(Code& code, KernelLaunch& launch) const {
  // Each field is aligned to its size, so in this order there is no padding between them.
  std::vector<Field> fields = fields_;
  std::ranges::stable_sort(fields, std::greater<>(), &Field::bytes);
  code.line("struct Params {{");
  int offset = 0;
  for (Field& field : fields) {
    code.line("{} {};", field.type, field.parameter.name);
    field.parameter.offset = offset;
    offset += field.bytes;
    launch.parameters.push_back(std::move(field.parameter));
  }
  code.line("}};");
  launch.parameter_bytes = static_cast<int>(round_up(offset, fields.front().bytes));
}

}  // namespace epifuse
