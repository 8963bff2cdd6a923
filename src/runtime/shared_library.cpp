#include "runtime/shared_library.h"

#include <dlfcn.h>
#include <link.h>

namespace epifuse {

SharedLibrary::SharedLibrary(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_ == nullptr) error_ = dlerror();
}

std::filesystem::path SharedLibrary::path() const {
  link_map* map = nullptr;
  return is_open() && dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

void* SharedLibrary::address_of(const char* symbol) const { return is_open() ? dlsym(handle_, symbol) : nullptr; }

}  // namespace epifuse
