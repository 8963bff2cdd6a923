#include "emit/decoder_printer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "ir/convert.h"
#include "ir/types.h"

namespace epifuse {
namespace {

std::string literal(double value) { return cuda_literal(value, DType::Float32); }

class DecoderPrinter {
 public:
  DecoderPrinter(const Plan& plan, Parameters& parameters)
      : analysis_(*plan.analysis),
        kernel_parameters_(parameters),
        decoding_(analysis_.decodings[0]),
        cells_(decoding_.body.cells),
        recipe_(analysis_.recipe ? &*analysis_.recipe : nullptr) {
    for (const Decoding& decoding : analysis_.decodings)
      blocks_.emplace_back(plan, decoding.body, parameters, fmt::format("weight{}_", blocks_.size()));
    find_parameters();
  }

  void print(Code& code) {
    code.line("\nstruct Kernel::Decoder {{");
    print_constants(code);
    print_fetch(code);
    print_prepare(code);
    print_shorten(code);
    print_tabulate(code);
    print_decode(code);
    code.line("\nEPIFUSE_DEVICE static bool has_weights(const Params& p, const Tile& tile) {{");
    code.line("return {};", analysis_.ragged() == Ragged::Rows ? "tile.group < p.groups" : "true");
    code.line("}}\n}};");
  }

 private:
  [[nodiscard]] bool is_packed() const { return recipe_ != nullptr && recipe_->is_packed; }
  [[nodiscard]] bool has_table() const { return recipe_ != nullptr && recipe_->source == Recipe::Source::Table; }
  [[nodiscard]] bool reads_nibbles() const { return recipe_ != nullptr && decoding_.packing > 1; }
  /// Whether the recipe raises denormals in two steps and then scales them, so that the scale could take the second.
  [[nodiscard]] bool has_shortcut() const {
    return is_packed() && recipe_->source == Recipe::Source::Integer &&
           analysis_.problem->product.a_type() == DType::BFloat16 && recipe_->fmas.size() > 2 &&
           recipe_->fmas[2].multiplier.parameter;
  }
  /// Blocks may name their cells differently.
  [[nodiscard]] std::string field(CellId id) const { return blocks_[0].name(id); }

  /// The parameters that `decode` reads, and the Loads behind them whose addresses need no other.
  void find_parameters() {
    const auto is_given = [&](CellId id) { return id == decoding_.codes || decoding_.is_parameter(id); };
    if (recipe_ == nullptr) {
      parameters_ = cone_of(decoding_.body, {decoding_.weight}, is_given);
      std::erase_if(parameters_, [&](CellId id) {
        const CellKind kind = cells_[id].kind;
        return !decoding_.is_parameter(id) || kind == CellKind::Digit || kind == CellKind::Constant ||
               kind == CellKind::Number;
      });
    } else {
      for (const Link& link : recipe_->links) {
        if (link.parameter && std::ranges::count(parameters_, *link.parameter) == 0)
          parameters_.push_back(*link.parameter);
      }
    }
    const auto everything = [](CellId) { return false; };
    const auto is_load = [&](CellId id) { return cells_[id].kind == CellKind::Load; };
    fetched_ = cone_of(decoding_.body, parameters_, everything);
    std::erase_if(fetched_, [&](CellId id) {
      return !is_load(id) || std::ranges::count_if(cone_of(decoding_.body, {id}, everything), is_load) > 1;
    });
  }

  void print_constants(Code& code) const {
    const int group_k = decoding_.group_k();
    unsigned byte_of_pair = 0;
    for (int pair = 0; recipe_ != nullptr && pair < 4; ++pair)
      byte_of_pair |= recipe_->byte_of_pair.at(pair) << 4 * pair;
    code.line("static constexpr int kPacking = {}, kGroupK = {};", decoding_.packing,
              std::min(group_k, analysis_.step_k));
    code.line("static constexpr bool kFollowsK = {}, kHasTail = {}, kReadsNibbles = {};",
              group_k <= kLongestDecodedStep, analysis_.problem->product.k() % analysis_.step_k != 0, reads_nibbles());
    code.line("static constexpr u32 kByteOfPair = {:#x};", byte_of_pair);
  }

  /// Prints `body` for whichever block `feature` is in, with the digits of that feature at `k` declared.
  void for_each_block(Code& code, std::string_view k, const std::function<void(CellPrinter&)>& body) {
    for (CellPrinter& block : blocks_) {
      code.line("{}{{",
                &block == &blocks_.back() ? "" : fmt::format("if (feature.block == {}) ", &block - blocks_.data()));
      std::vector<std::string> digits = {
          fmt::format("{} = feature.matrix", block.name(kMatrixDigit)),
          fmt::format("{} = feature.column", block.name(kFeatureDigit)),
          fmt::format("{} = {} >> {}", block.name(kUpperKDigit), k, decoding_.bits_of_k)};
      for (int bit = 0; bit < decoding_.bits_of_k; ++bit)
        digits.push_back(fmt::format("{} = {} >> {} & 1", block.name(kFirstBitOfK + bit), k, bit));
      code.line("[[maybe_unused]] const u32 {};", fmt::join(digits, ", "));
      body(block);
      code.close();
    }
  }

  /// A place within a pair or a word is printed as it is, so that the compiler folds what follows from it.
  [[nodiscard]] Given given_code(const CellPrinter& block, const std::string& code) const {
    Given given = {{decoding_.codes, code}};
    for (CellId id = 0; id < std::ssize(cells_); ++id) {
      if (cells_[id].kind != CellKind::Position) continue;
      const auto is_bit = [&](const AffineTerm& term) {
        return term.variable >= kFirstBitOfK && term.variable < kFirstBitOfK + decoding_.bits_of_k;
      };
      if (!std::ranges::all_of(cells_[id].address.terms, is_bit)) continue;
      given[id] = std::to_string(cells_[id].address.offset);
      for (const auto& [bit, step] : cells_[id].address.terms)
        given[id] += fmt::format(" + i64({}) * {}", block.name(bit), step);
    }
    return given;
  }

  /// A Load's element. Most take one step for each group, and then only that step is worked out in the main loop.
  std::string fetched_value(Code& code, CellPrinter& block, CellId id) {
    const Decoding& own = analysis_.decodings[&block - blocks_.data()];
    const Cell& load = own.body.cells[id];
    const int group = own.run_lengths[id];
    const auto k_of = [&](CellId digit) {
      return digit == kUpperKDigit ? 1 << own.bits_of_k : 1 << (digit - kFirstBitOfK);
    };
    Affine rest = load.address;
    std::int64_t step = 0;
    for (CellId digit = kUpperKDigit; digit < kFirstBitOfK + own.bits_of_k; ++digit) {
      if (k_of(digit) == group) step = load.address.step_of(digit);
    }
    for (CellId digit = kUpperKDigit; step != 0 && digit < kFirstBitOfK + own.bits_of_k; ++digit) {
      if (k_of(digit) >= group && own.body.cells[digit].size > 1)
        rest = rest + Affine::of(digit, -step * (k_of(digit) / group));
    }
    const auto follows_k = [&](const AffineTerm& term) {
      return own.run_lengths[term.variable] <= kLongestDecodedStep;
    };
    if (step == 0 || std::ranges::any_of(rest.terms, follows_k)) return block.stored_value(code, id);
    block.print(code, CellPrinter::variables(rest));
    return fmt::format(
        "({})[k / {}{}]", block.address(block.name(id), load.buffer, load.stored, rest, Steps::Wide), group,
        step == 1 ? "" : " * " + kernel_parameters_.wide(block.field_name(block.name(id)) + "_group_step", step));
  }

  void print_fetch(Code& code) {
    code.line("\nstruct Fetched {{");
    for (const CellId id : fetched_) code.line("{} {};", cuda_type(cells_[id].stored), field(id));
    code.line("}};\nEPIFUSE_DEVICE static Fetched fetch(const Params& p, Feature feature, u32 k) {{");
    for_each_block(code, "k", [&](CellPrinter& block) {
      code.line("Fetched fetched;");
      for (const CellId id : fetched_) {
        code.line("{{");
        const std::string value = fetched_value(code, block, id);
        code.line("fetched.{} = {};\n}}", field(id), value);
      }
      code.line("return fetched;");
    });
    code.close();
  }

  /// Each operand of the recipe's multiply-adds that has a parameter, with the name of its field.
  [[nodiscard]] std::vector<std::pair<std::string, const PairOperand*>> pair_parameters() const {
    std::vector<std::pair<std::string, const PairOperand*>> found;
    for (std::size_t i = 0; i < recipe_->fmas.size(); ++i) {
      const auto& [multiplier, addend] = recipe_->fmas[i];
      if (multiplier.parameter) found.emplace_back(fmt::format("multiplier{}", i), &multiplier);
      if (addend.parameter) found.emplace_back(fmt::format("addend{}", i), &addend);
    }
    return found;
  }

  /// `value` is the operand's parameter, or empty.
  [[nodiscard]] std::string pair_value(const PairOperand& operand, const std::string& value) const {
    if (value.empty()) {
      std::array<std::uint16_t, 2> bits{};
      for (int i = 0; i < 2; ++i)
        store_number(&bits.at(i), analysis_.problem->product.a_type(), operand.constant.at(i));
      return fmt::format("0x{:04X}{:04X}", bits[1], bits[0]);
    }
    const auto half = [&](double constant) {
      return fmt::format("convert<float>({}) * {} + {}", value, literal(operand.factor), literal(constant));
    };
    return fmt::format("bit_cast<u32>(round_pair<Kernel::A>({}, {}))", half(operand.constant[0]),
                       half(operand.constant[1]));
  }

  void print_prepare(Code& code) {
    code.line("\nstruct alignas(4) Parameters {{");
    if (is_packed()) {
      for (const auto& [name, operand] : pair_parameters()) code.line("u32 {};", name);
    } else {
      for (const CellId id : parameters_) code.line("{} {};", cuda_type(cells_[id].dtype), field(id));
    }
    code.line("}};");
    code.line("EPIFUSE_DEVICE static Parameters prepare(const Params& p, Feature feature, u32 k, Fetched fetched) {{");
    for_each_block(code, "k", [&](CellPrinter& block) {
      Given given;
      for (const CellId id : fetched_) given[id] = fmt::format("widen(fetched.{})", field(id));
      const std::vector<std::string> values = block.print(code, parameters_, given);
      std::vector<std::string> fields = values;
      if (is_packed()) {
        fields.clear();
        for (const auto& [name, operand] : pair_parameters())
          fields.push_back(
              pair_value(*operand, values[std::ranges::find(parameters_, operand->parameter) - parameters_.begin()]));
      }
      code.line("return {{{}}};", fmt::join(fields, ",\n"));
    });
    code.close();
  }

  void print_shorten(Code& code) const {
    code.line("\nstatic constexpr bool kHasShortcut = {};", has_shortcut());
    if (!has_shortcut()) return;
    code.line("EPIFUSE_DEVICE static bool shorten(Parameters& group) {{");
    code.line("return scale_exactly<6>(group.multiplier2){};\n}}",
              recipe_->fmas[1].addend.parameter ? " & scale_exactly<-6>(group.addend1)" : "");
  }

  void print_tabulate(Code& code) {
    const bool is_wide = has_table() && !is_packed();
    code.line("\nstatic constexpr bool kHasPairTable = {};", has_table() && is_packed());
    if (has_table() && is_packed()) {
      code.line("using Table = PairTable<{}>;", recipe_->is_high_first);
    } else {
      code.line("using Table = {};", is_wide ? cuda_type(accumulator_type(cells_[recipe_->value].dtype)) : "u32");
    }
    code.line("EPIFUSE_DEVICE static Table tabulate(const Params& p, Feature feature, u32 nibble) {{");
    if (!has_table()) {
      code.line("return 0;\n}}");
      return;
    }
    const int shift = 8 * recipe_->byte_of_pair[0] + (recipe_->is_high_first ? 4 : 0);
    for_each_block(code, "0", [&](CellPrinter& block) {
      const Given given = given_code(block, fmt::format("Kernel::B(nibble << {})", shift));
      const std::string value = block.print(code, {recipe_->value}, given)[0];
      code.line("return {};", is_wide ? value : fmt::format("Table(convert<Kernel::A>({}).bits)", value));
    });
    code.close();
  }

  void print_decode(Code& code) {
    code.line(
        "\ntemplate <bool kIsShort>\nEPIFUSE_DEVICE static u32 decode(const Params& p, Feature feature, const "
        "Parameters& group, Table table, "
        "u32 "
        "first_k, {} codes) {{",
        reads_nibbles() ? "u32" : "Packed<Kernel::B, 2>");
    if (recipe_ != nullptr) print_pair(code);
    if (is_packed()) {
      code.line("return pair;\n}}");
      return;
    }
    code.line("const auto weight = [&](int half) {{");
    if (recipe_ != nullptr) {
      print_links(code);
    } else {
      for_each_block(code, "(first_k | half)", [&](CellPrinter& block) {
        Given given = given_code(block, "widen(codes.at[half])");
        for (const CellId id : parameters_) given[id] = "group." + field(id);
        const std::string value = block.print(code, {decoding_.weight}, given)[0];
        code.line("return {};", value);
      });
    }
    code.line("}};\nreturn bit_cast<u32>(convert_pair<Kernel::A>(weight(0), weight(1)));\n}}");
  }

  void print_fma(Code& code, const PairFma& fma, std::size_t index) const {
    code.line("pair = fma_pair<Kernel::A>(pair, {}, {});",
              fma.multiplier.parameter ? fmt::format("group.multiplier{}", index) : pair_value(fma.multiplier, ""),
              fma.addend.parameter ? fmt::format("group.addend{}", index) : pair_value(fma.addend, ""));
  }

  /// Leaves the recipe's result in `pair` if it is packed, and else the codes' `values`.
  void print_pair(Code& code) const {
    if (recipe_->source == Recipe::Source::Integer) {
      code.line("u32 pair = mask_and_flip({}, {:#x}, {:#x});", reads_nibbles() ? "codes" : "spread(codes)",
                recipe_->mask, recipe_->flip);
    } else if (has_table()) {
      code.add(is_packed() ? "u32 pair = codes;  // looked up already"
                           : fmt::format("const auto values = look_up<{}>(table, codes);", recipe_->is_high_first));
    } else {
      code.line("const auto values = widen_pair(codes);");
      if (is_packed()) code.line("u32 pair = bit_cast<u32>(round_pair<Kernel::A>(values.at[0], values.at[1]));");
    }
    if (has_shortcut()) {
      PairFma both = recipe_->fmas[1];
      for (double& factor : both.multiplier.constant) factor *= recipe_->fmas[0].multiplier.constant[0] / 64;
      for (double& addend : both.addend.constant) addend /= 64;
      code.line("if constexpr (kIsShort) {{");
      print_fma(code, both, 1);
      code.line("}} else {{");
    }
    for (std::size_t i = 0; i < recipe_->fmas.size(); ++i) {
      print_fma(code, recipe_->fmas[i], i);
      if (has_shortcut() && i == 1) code.close();
    }
    if (recipe_->source == Recipe::Source::Integer && !is_packed())
      code.line("const auto values = widen_pair(bit_cast<Packed<Kernel::A, 2>>(pair));");
  }

  void print_links(Code& code) const {
    std::string value = fmt::format("convert<{}>(values.at[half])", cuda_type(cells_[recipe_->value].dtype));
    for (const auto& [id, parameter, parameter_is_first] : recipe_->links) {
      const Cell& cell = cells_[id];
      std::string result = fmt::format("round_through<{}>({})", cuda_type(cell.stored), value);
      if (parameter) {
        std::string other = "group." + field(*parameter);
        if (parameter_is_first) std::swap(value, other);
        result = fmt::format(fmt::runtime(info(cell.op).cuda), value, other);
      }
      code.line("const {} link{} = {};", cuda_type(cell.dtype), id, result);
      value = fmt::format("link{}", id);
    }
    code.line("return {};", value);
  }

  const Analysis& analysis_;
  Parameters& kernel_parameters_;
  /// The first block's, whose form all have.
  const Decoding& decoding_;
  const std::vector<Cell>& cells_;
  const Recipe* recipe_;
  std::vector<CellPrinter> blocks_;
  std::vector<CellId> parameters_;
  std::vector<CellId> fetched_;
};

}  // namespace

void print_decoder(Code& code, const Plan& plan, Parameters& parameters) {
  parameters.count("k", plan.analysis->problem->product.k());
  DecoderPrinter(plan, parameters).print(code);
}

void print_features(Code& code, SegmentScope& scope) {
  const Product& product = scope.plan.analysis->problem->product;
  const Segment& segment = scope.segment();
  const bool is_paired = scope.gemm.layout->b.by_segment[scope.index].is_paired;
  code.line("\nEPIFUSE_DEVICE static Feature locate_feature(const Params& p, const Tile& tile, u32 at) {{");
  code.line("[[maybe_unused]] const u32 tap = {};", is_paired ? "at / (2 * kTapWidth) * 2 + at % 2" : "at / kTapWidth");
  code.line("const u32 in_tap = at{} % kTapWidth;", is_paired ? " / 2" : "");
  code.line("[[maybe_unused]] const Row row = locate_row(p, tile, 0);");
  code.line("const Column column = locate_column(p, tile, in_tap & ~15, in_tap & 15);");
  for (std::size_t tap = 0; tap < segment.taps.size(); ++tap) {
    const TapPlace place = place_of_tap(product, segment, tap);
    const auto value = [&](std::string_view what, const Affine& affine) {
      const std::string label = fmt::format("tap{}_{}", tap, what);
      return fmt::format("{} + (column.valid ? u32({}) : 0)",
                         scope.parameters.count(scope.cells.field_name(label), affine.offset),
                         scope.cells.terms(label, affine, Steps::Narrow));
    };
    const std::string matrix =
        product.ragged == Ragged::Rows ? "smaller(tile.group, p.groups - 1)" : value("matrix", place.matrix);
    code.line("{}return {{{}, {}, {}}};", tap + 1 < segment.taps.size() ? fmt::format("if (tap == {}) ", tap) : "",
              place.block, matrix, value("feature", place.feature));
  }
  code.close();
}

}  // namespace epifuse
