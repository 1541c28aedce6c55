// Runs a grid on an x86-64 host: in a plain loop, or with a coroutine for each thread.
#include <math.h>
#include <xmmintrin.h>

#include "grid.h"

namespace {
enum State { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, DONE };
using Kernel = void (*)(void**);
const int MOST_THREADS = 1024, STACK_WORDS = 8192, SAVED_REGISTERS = 6;

alignas(16) void* stacks[MOST_THREADS][STACK_WORDS];
void *tops[MOST_THREADS], *scheduler, **parameters;
State states[MOST_THREADS];
Kernel kernel;
int running;

// CUDA's -ftz. The host's mode covers float64 too, which a GPU leaves alone.
struct FlushingSubnormals {
    unsigned earlier = _mm_getcsr();
    FlushingSubnormals() { _mm_setcsr(earlier | 0x8040); }
    ~FlushingSubnormals() { _mm_setcsr(earlier); }
};

// Unlike swapcontext, this makes no system call.
__attribute__((naked)) void switch_stacks(void** from, void* to) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

void pause_as(State state) {
    states[running] = state;
    switch_stacks(&tops[running], scheduler);
}

void thread_body() {
    kernel(parameters);
    pause_as(DONE);
}

void become(unsigned thread) {
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                 thread / blockDim.x / blockDim.y};
}

bool release(State barrier, int threads) {
    bool any = false;
    for (int t = 0; t < threads; t++)
        if (states[t] == barrier) states[t] = READY, any = true;
    return any;
}

void run_coroutines(int threads) {
    for (int t = 0; t < threads; t++) {
        void** start = stacks[t] + STACK_WORDS - 2;
        *start = (void*)thread_body;
        tops[t] = start - SAVED_REGISTERS;
        states[t] = READY;
    }
    do {
        for (running = 0; running < threads; running++)
            if (states[running] == READY) become(running), switch_stacks(&scheduler, tops[running]);
    } while (release(AT_WARP_BARRIER, threads) || release(AT_BLOCK_BARRIER, threads));
}
}  // namespace

Triple threadIdx, blockIdx, blockDim, gridDim;
unsigned long long shuffle_board[MOST_THREADS];
void __syncthreads() { pause_as(AT_BLOCK_BARRIER); }
void __syncwarp(unsigned) { pause_as(AT_WARP_BARRIER); }

extern "C" void run_cupy_kernel(Kernel entry, void** arguments, bool has_barriers, Triple* sizes) {
    FlushingSubnormals mode;
    kernel = entry, parameters = arguments, gridDim = sizes[0], blockDim = sizes[1];
    int threads = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned b = 0; b < gridDim.x * gridDim.y * gridDim.z; b++) {
        blockIdx = {b % gridDim.x, b / gridDim.x % gridDim.y, b / gridDim.x / gridDim.y};
        if (has_barriers) run_coroutines(threads);
        else for (int t = 0; t < threads; t++) become(t), entry(arguments);
    }
}

extern "C" long run_our_launch(long (*entry)(void*, long), void* words, long blocks) {
    FlushingSubnormals mode;
    return entry(words, blocks);
}
