// The grammar of the command line, and its exit statuses. CLI11 is slow to compile, so no other file includes it.
#include "cli/cli.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <limits>
#include <map>

#include "api/backends.h"
#include "cli/commands.h"
#include "cli/input_error.h"
#include "runtime/choice.h"

namespace epifuse::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadInput = 2;

constexpr const char* kOperandHelp = R"(An operand is one of:
  x.npy                   a NumPy file
  w.safetensors:KEY       one tensor of a safetensors file
  w.npy:T, w.safetensors:KEY:T
                          the same, transposed, as a linear layer's weight must be for B
  0.5                     a number
  bf16:4096x1024          seeded random data; the types are f32 f16 bf16 e4m3 e5m2 i8 u8 i32 i64 bool
  bf16:1024x4096:T        the same, stored column-major, as the weight of a linear layer is

Example, where mlp.py holds `def mlp(accum, bias): return gelu(accum + bias)`:
  epifuse run mlp.py bf16:512x256 bf16:256x1024:T bias=bf16:1024 --check -o results

Exit status: 0, 1 for a failed run or check, 2 for bad input.)";

/// Adds an option whose value is one of the names in `choices`.
template <class Value>
CLI::Option* add_choice(CLI::App& command, const std::string& flag, Value& value,
                        const std::vector<std::pair<std::string, Value>>& choices, const std::string& help) {
  const std::map<std::string, Value> by_name(choices.begin(), choices.end());
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto set = [&value, by_name](const std::string& name) { value = by_name.at(name); };
  return command.add_option_function<std::string>(flag, set, help)
      ->check(CLI::IsMember(names).description(""))
      ->type_name(fmt::to_string(fmt::join(names, "|")));
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "epifuse " EPIFUSE_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(kOperandHelp);
    add_run();
    add_explain();
    add_emit();
    add_export();
    add_bench();
    add_tune();
    add_cache();
    app_.add_subcommand("info", "Show the GPUs, compilers and cache that epifuse finds")
        ->footer("")
        ->callback(info_command);
  }

  /// Runs the subcommand, and gives the exit status unless that throws.
  int run(int argc, const char* const* argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kBadInput;
    } catch (const ProgramError& error) {
      refuse("{}: {}", request_.program, error.what());
    }
    if (!app_.get_subcommands().empty()) return status_;
    std::fputs(app_.help().c_str(), stderr);
    return kBadInput;
  }

 private:
  /// A subcommand that takes a program, its operands and the options.
  CLI::App& add_command(const std::string& name, const std::string& help, std::function<void(const Call&)> action) {
    CLI::App& command = *app_.add_subcommand(name, help);
    command.add_option("PROGRAM", request_.program, "FILE.py, FILE.py:FUNCTION, or - for standard input")->required();
    command.add_option("OPERANDS", request_.operands,
                       "NAME=OPERAND for each parameter; but for accum, first A and B, shaped as in A @ B");
    for (CLI::Option* positional : command.get_options()) positional->type_name("");
    command.option_defaults()->group("Kernel options");
    add_options(command);
    command.option_defaults()->group("Options");
    command.callback([this, action = std::move(action)] { action(Call(request_)); });
    return command;
  }

  void add_options(CLI::App& command) {
    Options& options = request_.options;
    const auto set_out_dtype = [&options](const std::string& name) {
      options.out_dtype = parse_dtype(name);
      if (!options.out_dtype) refuse("--out-dtype: '{}' is not a type, such as f32 or bfloat16", name);
    };
    command.add_option_function<std::string>("--out-dtype", set_out_dtype, "The type of outputs that are not cast")
        ->type_name("TYPE");
    command.add_flag("--fast-accum", options.fast_accum, "Leave fp8 sums in the tensor cores");
    command.add_flag("--tf32", options.tf32, "Round float32 operands to tf32");
    command.add_flag("--tune", options.tune, "Use the tuner's choice; a run tunes first if there is none");
    command.add_option("--max-sms", options.max_sms, "The most SMs to occupy; 0 is all")
        ->check(CLI::Range(0, std::numeric_limits<int>::max()).description(""));
    add_choice(command, "--backend", options.backend, backend_names(),
               "By default the best for the GPU, or the CPU with none");
  }

  void add_seed(CLI::App& command) { command.add_option("--seed", request_.seed, "Varies the random data of specs"); }

  void add_arch(CLI::App& command) {
    const auto set_arch = [this](const std::string& arch) {
      try {
        arch_ = facts_for(arch).arch();
      } catch (const Error& error) {
        refuse("--arch: {}", error.what());
      }
    };
    command.add_option_function<std::string>("--arch", set_arch, "As sm_80; by default the GPU present, else sm_90a")
        ->type_name("ARCH");
  }

  void add_run() {
    CLI::App& command =
        add_command("run", "Run a program: on the GPU if there is one, else on the CPU",
                    [this](const Call& call) { status_ = run_command(call, output_, check_) ? 0 : kFailure; });
    command.add_option("-o,--output", output_, "FILE.safetensors, FILE.npy for a lone output, or a folder")
        ->type_name("PATH");
    command.add_flag("--check", check_, "Compare the outputs with the CPU reference");
    add_seed(command);
  }

  void add_explain() {
    CLI::App& command = add_command(
        "explain", "Show the kernel, its predicted time and the bytes that it moves", [this](const Call& call) {
          const Compiler compiler(call.problem(call.layouts()), call.options());
          fmt::print("{}", explain(compiler, arch_, as_json_ ? ExplainFormat::Json : ExplainFormat::Text));
        });
    command.add_flag("--json", as_json_, "Print the same facts as JSON");
    add_arch(command);
  }

  void add_emit() {
    CLI::App& command = add_command("emit", "Print the kernel as CUDA, PTX, a cubin or CUTLASS",
                                    [this](const Call& call) { emit_command(call, emit_, arch_, output_); });
    add_choice(command, "--target", emit_.target,
               {{"cuda", Target::Cuda}, {"ptx", Target::Ptx}, {"cubin", Target::Cubin}, {"cutlass", Target::Cutlass}},
               "What to print; by default cuda");
    command.add_option("-o,--output", output_, "Where to write it; by default standard output")->type_name("FILE");
    add_arch(command);
    command.option_defaults()->group("CUTLASS options");
    add_cutlass_options(command);
  }

  void add_cutlass_options(CLI::App& command) {
    const auto add = [&](const std::string& key, const std::string& form, const std::string& help) {
      const auto choose = [this, key](const std::string& value) { emit_.choices += fmt::format("{}={},", key, value); };
      command.add_option_function<std::string>("--" + key, choose, help)->type_name(form);
    };
    add("tile", "MxN", "By default 128x128");
    add("cluster", "MxN", "By default 2x1");
    add("schedule", "NAME", "cooperative, ping-pong or stream-k");
    command.add_option("--name", emit_.symbol, "The name of the C entry; by default epifuse_gemm")->type_name("SYMBOL");
    command.add_flag("--visitors-only", emit_.visitors_only,
                     "Only the visitors and their arguments, for your own kernel");
  }

  void add_export() {
    CLI::App& command = add_command("export", "Write the kernels as C files that need only the CUDA driver",
                                    [this](const Call& call) { export_command(call, export_, arch_, output_); });
    command.add_option("--name", export_.symbol, "The name of the C function and of its files")
        ->type_name("SYMBOL")
        ->required();
    command.add_option("-o,--output", output_, "Where to write SYMBOL.h and SYMBOL.c")->type_name("FOLDER")->required();
    command.add_option("--m-range", export_.range, "The values of M to serve; by default from 1 to A's rows")
        ->type_name("LOW:HIGH[:STEP]");
    command.add_option("--follows-m", export_.following, "The dims of an input that grow with M; by default a guess")
        ->type_name("NAME=DIM,...")
        ->allow_extra_args(false);
    add_arch(command);
  }

  void add_bench() {
    CLI::App& command = add_command("bench", "Time the kernel against cuBLASLt's bare matmul",
                                    [this](const Call& call) { bench_command(call, bench_seconds_); });
    add_seconds(command, bench_seconds_, "The length of each of the four timed runs");
    add_seed(command);
  }

  void add_tune() {
    CLI::App& command = add_command("tune", "Time the best configurations, and record the winner",
                                    [this](const Call& call) { tune_command(call, tune_); });
    command.add_option("--candidates", tune_.candidates, "How many configurations to try")
        ->check(CLI::Range(1, 1000).description(""))
        ->capture_default_str();
    add_seconds(command, tune_.seconds, "The most GPU time to spend");
    add_seed(command);
  }

  static void add_seconds(CLI::App& command, double& seconds, const std::string& help) {
    command.add_option("--seconds", seconds, help)
        ->check(CLI::Range(0.001, 3600.0).description(""))
        ->capture_default_str();
  }

  void add_cache() {
    CLI::App& command = *app_.add_subcommand("cache", "List or clear the compiled kernels and tuning records");
    command.footer("EPIFUSE_CACHE_DIR moves the cache, and EPIFUSE_CACHE_MAX_MB bounds it.");
    add_choice(command, "ACTION", cache_action_, {{"list", list_cache_command}, {"clear", clear_cache_command}},
               "By default list");
    command.add_flag_callback(
        "--clear", [this] { cache_action_ = clear_cache_command; }, "The same as the action clear");
    command.callback([this] { cache_action_(); });
  }

  CLI::App app_{"Fuses whatever follows a matmul into one GEMM kernel.", "epifuse"};
  Request request_;
  std::string output_;
  std::string arch_;
  bool check_ = false;
  bool as_json_ = false;
  EmitSettings emit_;
  ExportSettings export_;
  double bench_seconds_ = 1;
  TuneSettings tune_;
  void (*cache_action_)() = list_cache_command;
  int status_ = 0;
};

int report(int status, const char* message) {
  std::fflush(stdout);
  std::fprintf(stderr, "epifuse: %s\n", message);
  return status;
}

}  // namespace

int main(int argc, const char* const* argv) {
  try {
    const int status = CommandLine().run(argc, argv);
    const bool written = std::fflush(stdout) == 0 && std::ferror(stdout) == 0;
    return written ? status : report(kFailure, "cannot write to standard output");
  } catch (const InputError& error) {
    return report(kBadInput, error.what());
  } catch (const OperandError& error) {
    return report(kBadInput, error.what());
  } catch (const std::bad_alloc&) {
    return report(kFailure, "out of host memory");
  } catch (const std::exception& error) {
    return report(kFailure, error.what());
  }
}

}  // namespace epifuse::cli
