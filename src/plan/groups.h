// What the planner assumes of a grouped product, whose groups' sizes only the device knows.
#pragma once

#include <cstdint>

#include "plan/schedule.h"

namespace epifuse {

/// How many groups of rows are taken to have any, and so to have their B read.
std::int64_t used_groups(const Product& product);

/// Sets the counts of row tiles. Each group starts a row of tiles of its own, and so do the rows past the last.
void count_ragged_tiles(const Product& product, const Config& config, Schedule& schedule);

/// Sets the order in which RaggedRowsScheduler takes tiles: each group by supertiles of rows.
void order_ragged_tiles(const Analysis& analysis, const GemmLayout& layout, const Config& config, Schedule& schedule);

/// Whether the tiles that the offsets leave without rows must run too: each has slots in the sums over rows.
bool runs_empty_tiles(const GemmLayout& layout);

/// Whether the main loop picks that operand from a table.
bool gathers_a(const Analysis& analysis);
bool gathers_b(const Analysis& analysis);

/// Those cells without the sweep that copies the picked rows, for a main loop that gathers them itself.
Cells without_gathering_sweep(const Product& product, Cells cells);

/// For ragged K. Throws an OperandError if the product has several stretches, which no main loop cuts into groups.
std::int64_t mean_steps_of_a_group(const Product& product, int step_k);

}  // namespace epifuse
