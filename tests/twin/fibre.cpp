#include "fibre.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <vector>

/// Pushes the registers that a call must keep, stores the stack pointer in `from`, and undoes the same on stack `to`.
extern "C" void twin_switch(void** from, void* to);

#ifndef __x86_64__
#error "The twin switches stacks on x86-64 only."
#endif

asm(R"(
  .pushsection .text
  .globl twin_switch
  .hidden twin_switch
twin_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace twin {

void Fibre::start(std::size_t index, void (*entry)()) {
  static std::vector<char*> pool;
  while (pool.size() <= index) {
    void* stack =
        mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) throw std::bad_alloc();
    mprotect(stack, static_cast<std::size_t>(getpagesize()), PROT_NONE);
    pool.push_back(static_cast<char*>(stack));
  }
  stack_ = reinterpret_cast<std::uintptr_t>(pool[index]);

  // Staggered tops keep the stacks out of each other's cache sets. From `frame` up lie six registers, the entry, and a
  // null return address. The null frame pointer among the six ends a trace.
  auto** frame = reinterpret_cast<void**>(pool[index] + kStackBytes - index % 61 * 320) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(entry);
  saved_ = static_cast<void*>(frame);
}

void Fibre::resume() { twin_switch(&caller_, saved_); }
void Fibre::suspend() { twin_switch(&saved_, caller_); }

}  // namespace twin
