// The `epifuse` command.
#pragma once

namespace epifuse::cli {

/// Gives the exit status: 0, 1 for a failed run or check, 2 for bad input. It throws nothing.
int main(int argc, const char* const* argv);

}  // namespace epifuse::cli
