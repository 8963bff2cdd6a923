// What a kernel, compiled for the host, asks of the simulator. Every kernel includes it, so it includes nothing.
#pragma once

namespace twin {

using u32 = unsigned int;
using u64 = unsigned long long;

struct Dim {
  unsigned x = 1, y = 1, z = 1;
};

/// What the fake NVRTC exports for each kernel, as `twin_kernel_NAME`.
struct KernelInfo {
  void (*entry)(const void* parameters);
  int parameter_bytes;
  /// `__launch_bounds__`: threads, then blocks on an SM.
  int bounds[2];
  /// `__cluster_dims__`, or zeros.
  int cluster[3];
};

enum class Element { F16, Bf16, E4m3, E5m2, I8, Tf32 };

struct Wgmma {
  void* sums;
  int columns;
  Element a_type, b_type;
  bool a_is_k_major, b_is_k_major;
  u64 a, b;
  bool accumulate;
  /// In place of the descriptor `a`.
  const u32* a_registers = nullptr;
  /// For a sparse A; else -1.
  int selector = -1;
  u32 metadata = 0;
};

struct Box {
  const void* map;
  int origin[3];
};

Dim thread_index();
Dim block_index();
Dim block_size();
Dim grid_size();

u32 shared_base();
void load_shared(void* value, u32 address, int bytes, int alignment);
void store_shared(u32 address, const void* value, int bytes, int alignment);
void load_matrices(u32* registers, u32 address, bool transposed);
void store_matrices(u32 address, const u32* registers, bool transposed);

void copy_async(u32 destination, const void* source, int bytes, int size = 16);
void copy_async_commit();
void copy_async_arrive(u32 barrier);
void copy_async_wait(int pending);

u64 shuffle(u64 bits, int lane);
void sync_warp();
void sync_block();
void sync_named(int barrier, int threads, bool wait);
void sync_cluster();
void wait_for_previous_kernel();
void trap_if(bool condition);
void set_registers(int count, bool grow);
/// Lets other threads run.
void yield();

void barrier_init(u32 barrier, int arrivals);
/// `rank` is -1 for this block.
void barrier_arrive(u32 barrier, int rank, int expected_bytes);
void barrier_wait(u32 barrier, u32 parity);

void check_map(const void* map);
/// `blocks` is -1 for this block alone.
void tma_load(u32 destination, const Box& box, u32 barrier, int blocks);
void tma_prefetch(const Box& box);
void tma_store(const Box& box, u32 source);
void tma_store_commit();
void tma_store_wait(int pending);
void fence_async_shared();

void wgmma_fence();
void wgmma(const Wgmma& product);
void wgmma_commit();
void wgmma_wait(int pending);
void mma(void* sums, const u32* a, u32 b0, u32 b1, Element type);

}  // namespace twin
