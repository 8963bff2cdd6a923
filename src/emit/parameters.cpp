#include "emit/parameters.h"

#include <algorithm>

#include "ir/types.h"

namespace epifuse {

std::string Parameters::add(std::string_view type, int bytes, KernelParameter parameter) {
  const std::string name = parameter.name;
  if (names_.insert(name).second)
    fields_.push_back({fmt::format("{} {};", type, name), bytes, bytes, {std::move(parameter)}});
  return fmt::format("{}.{}", owner_, name);
}

std::string Parameters::count(const std::string& name, std::int64_t value) {
  return add("u32", 4, {name, 0, static_cast<std::int32_t>(value)});
}

std::string Parameters::wide(const std::string& name, std::int64_t value) { return add("i64", 8, {name, 0, value}); }

std::string Parameters::pointer(const std::string& name, std::string_view pointee, const Address& address) {
  return add(fmt::format("{}*", pointee), 8, {name, 0, address});
}

std::string Parameters::map(const std::string& name, const TensorMapSpec& spec) {
  return add("TensorMap", 128, {name, 0, spec});
}

std::string Parameters::number(int index, DType dtype) {
  const std::string type(cuda_type(dtype));
  // Counting the numbers anew gives segments that are alike the same names.
  const std::size_t own = numbers_.try_emplace(index, numbers_.size()).first->second;
  return add(type, bytes_of(dtype), {fmt::format("number{}_{}", own, type), 0, NumberSpec{index, dtype}});
}

bool Parameters::has_fields_of(const Parameters& other) const {
  return std::ranges::equal(fields_, other.fields_, {}, &Field::declaration, &Field::declaration);
}

void Parameters::array(const std::string& name, const std::string& type, const std::vector<Parameters>& elements) {
  Field whole;
  for (std::size_t i = 0; i < elements.size(); ++i) {
    Field element = elements[i].as_struct(type);
    for (KernelParameter& value : element.values) {
      value.name = fmt::format("{}[{}].{}", name, i, value.name);
      value.offset += whole.bytes;
      whole.values.push_back(std::move(value));
    }
    whole.declaration = fmt::format("{}\n{} {}[{}];", element.declaration, type, name, elements.size());
    whole.alignment = element.alignment;
    whole.bytes += element.bytes;
  }
  fields_.push_back(std::move(whole));
}

Parameters::Field Parameters::as_struct(std::string_view type) const {
  // In this order there is no padding between the fields.
  std::vector<Field> fields = fields_;
  std::ranges::stable_sort(fields, std::greater<>(), &Field::alignment);
  Field whole{.declaration = fmt::format("struct {} {{\n", type), .alignment = fields.front().alignment};
  for (Field& field : fields) {
    whole.declaration += field.declaration + "\n";
    for (KernelParameter& value : field.values) {
      value.offset += whole.bytes;
      whole.values.push_back(std::move(value));
    }
    whole.bytes += field.bytes;
  }
  whole.declaration += "};";
  whole.bytes = static_cast<int>(round_up(whole.bytes, whole.alignment));
  return whole;
}

void Parameters::finish(Code& code, KernelLaunch& launch) const {
  Field whole = as_struct("Params");
  code.add(whole.declaration);
  launch.parameters = std::move(whole.values);
  launch.parameter_bytes = whole.bytes;
}

}  // namespace epifuse
