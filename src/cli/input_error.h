// Mistakes in a command's arguments or files.
#pragma once

#include <fmt/format.h>

#include <utility>

#include "epifuse/error.h"

namespace epifuse::cli {

class InputError : public Error {
 public:
  using Error::Error;
};

template <class... Values>
[[noreturn]] void refuse(fmt::format_string<Values...> reason, Values&&... values) {
  throw InputError(fmt::format(reason, std::forward<Values>(values)...));
}

}  // namespace epifuse::cli
