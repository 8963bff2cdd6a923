// The fake NVRTC: the functions that runtime/nvrtc.h names.
#include <algorithm>
#include <array>

#include "fault.h"
#include "module.h"

namespace {

struct Program {
  std::string source;
  twin::Compiled compiled;
};

constexpr std::array kCapabilities = {80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};
constexpr int kInvalidProgram = 4;
constexpr int kCompilationError = 6;

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return 0;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = kCapabilities.size();
  return 0;
}

int nvrtcGetSupportedArchs(int* capabilities) {
  std::ranges::copy(kCapabilities, capabilities);
  return 0;
}

int nvrtcCreateProgram(Program** program, const char* source, const char* /*name*/, int /*header_count*/,
                       const char* const* /*headers*/, const char* const* /*header_names*/) {
  *program = new Program{source, {}};
  return 0;
}

int nvrtcDestroyProgram(Program** program) {
  delete *program;
  *program = nullptr;
  return 0;
}

int nvrtcCompileProgram(Program* program, int option_count, const char* const* options) {
  try {
    program->compiled = twin::compile(program->source, {options, options + option_count});
  } catch (const twin::Fault& fault) {
    program->compiled.log = fault.what();
  }
  return program->compiled.image.empty() ? kCompilationError : 0;
}

int nvrtcGetProgramLogSize(Program* program, std::size_t* size) {
  *size = program->compiled.log.size() + 1;
  return 0;
}

int nvrtcGetCUBINSize(Program* program, std::size_t* size) {
  *size = program->compiled.image.size();
  return 0;
}

int nvrtcGetProgramLog(Program* program, char* log) {
  *std::ranges::copy(program->compiled.log, log).out = '\0';
  return 0;
}

int nvrtcGetCUBIN(Program* program, char* cubin) {
  std::ranges::copy(program->compiled.image, cubin);
  return 0;
}

int nvrtcGetPTXSize(Program* /*program*/, std::size_t* /*size*/) { return kInvalidProgram; }
int nvrtcGetPTX(Program* /*program*/, char* /*ptx*/) { return kInvalidProgram; }
}
