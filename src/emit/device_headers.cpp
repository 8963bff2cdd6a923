#include "emit/device_headers.h"

#include <map>
#include <set>

namespace epifuse {
namespace {

std::string_view header_text(std::string_view name) {
  static const std::map<std::string_view, std::string_view> headers = {
#include "device_headers.inc"
  };
  return headers.at(name);
}

void append_inlined(std::string_view source, std::set<std::string_view>& seen, std::string& result) {
  constexpr std::string_view kDirective = "#include \"";
  for (std::size_t at = source.find(kDirective); at != std::string_view::npos; at = source.find(kDirective)) {
    result += source.substr(0, at);
    source.remove_prefix(at + kDirective.size());
    const std::string_view name = source.substr(0, source.find('"'));
    source.remove_prefix(name.size() + 1);
    if (seen.insert(name).second) append_inlined(header_text(name), seen, result);
  }
  result += source;
}

}  // namespace

std::string inline_device_headers(std::string_view source) {
  std::set<std::string_view> seen;
  std::string result;
  append_inlined(source, seen, result);
  return result;
}

}  // namespace epifuse
