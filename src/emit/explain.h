// What `explain` tells a user of a plan. docs/cli.md explains its words and lists its keys.
#pragma once

#include <cstdint>
#include <string>

namespace epifuse {

struct Plan;

enum class ExplainFormat : std::uint8_t { Text, Json };

/// The kernels, their predicted time, and the bytes moved against those of separate ops.
std::string explain_plan(const Plan& plan, ExplainFormat format);

}  // namespace epifuse
