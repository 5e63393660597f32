// Enough of CUDA to run our kernels on a CPU. Thread blocks run one after another, and a block's
// threads are coroutines that take turns at barriers and at atomic operations.

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ thread_local
#define __ldcs(place) (*(place))
#define __popcll __builtin_popcountll

thread_local double shared_memory[256];

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

const int MOST_THREADS = 1024, STACK_BYTES = 1 << 15;
static char stacks[MOST_THREADS][STACK_BYTES];
static jmp_buf scheduler, threads[MOST_THREADS];
static bool running[MOST_THREADS];
static void (*body)();
static void** arguments;

static void yield() {
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

struct Barrier {
    unsigned arrived, generation;

    void wait(unsigned expected) {
        const unsigned mine = generation;
        if (++arrived == expected) arrived = 0, ++generation;
        do yield();
        while (generation == mine);
    }
};
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];

static void serve() {
    for (;;) {
        yield();
        body();
        running[threadIdx.x] = false;
    }
}

static void start_threads() {
    static ucontext_t context;
    for (threadIdx.x = 0; threadIdx.x < MOST_THREADS; ++threadIdx.x) {
        getcontext(&context);
        context.uc_stack = {.ss_sp = stacks[threadIdx.x], .ss_size = STACK_BYTES};
        makecontext(&context, serve, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

static void run(unsigned blocks, unsigned size) {
    static const bool started = (start_threads(), true);
    static unsigned left, turn;
    gridDim.x = blocks, blockDim.x = size;
    for (blockIdx.x = 0; started && blockIdx.x < blocks; ++blockIdx.x) {
        memset(running, true, size);
        for (left = size; left;)
            for (turn = left = 0; turn < size; ++turn) {
                // Block sizes are powers of two, so this visits all threads, out of order.
                threadIdx.x = (turn * 37 + 11) % size;
                if (running[threadIdx.x] && !_setjmp(scheduler)) _longjmp(threads[threadIdx.x], 1);
                left += running[threadIdx.x];
            }
    }
}

template <typename... Args, size_t... I>
void call(void (*kernel)(Args...), std::index_sequence<I...>) {
    kernel(*(Args*)arguments[I]...);
}

// Returns false, and runs nothing, unless the kernel takes `count` arguments of 8 bytes each.
template <auto Kernel, typename... Args>
bool launch(void (*)(Args...), unsigned blocks, unsigned size, void** given, size_t count) {
    if (count != sizeof...(Args) || ((sizeof(Args) != 8) || ...)) return false;
    arguments = given;
    body = [] { call(Kernel, std::index_sequence_for<Args...>()); };
    run(blocks, size);
    return true;
}

template <typename T, typename Change>
T atomic(T* place, Change change) {
    yield();
    const T old = *place;
    *place = change(old);
    return old;
}

}  // namespace emulator

#define EXPORT(name) \
    extern "C" bool launch_##name(unsigned blocks, unsigned size, void** given, unsigned count) { \
        return emulator::launch<name>(name, blocks, size, given, count); \
    }

#define ATOMIC(name, result) \
    template <typename T> \
    T name(T* place, T value) { \
        return emulator::atomic(place, [=](T old) { return result; }); \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicMin, old < value ? old : value)
ATOMIC(atomicMax, old > value ? old : value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicExch, value)

static int atomicCAS(int* place, int expected, int value) {
    return emulator::atomic(place, [=](int old) { return old == expected ? value : old; });
}

static void __syncthreads() { emulator::block_barrier.wait(blockDim.x); }

template <typename T>
T __shfl_down_sync(unsigned, T value, unsigned step) {
    static T values[emulator::MOST_THREADS];
    values[threadIdx.x] = value;
    emulator::warp_barriers[threadIdx.x / 32].wait(32);
    if (threadIdx.x % 32 + step < 32) value = values[threadIdx.x + step];
    emulator::warp_barriers[threadIdx.x / 32].wait(32);
    return value;
}

static int min(int a, int b) { return a < b ? a : b; }
static double __dmul_rn(double a, double b) { return a * b; }

static long long __double_as_longlong(double value) {
    long long bits;
    memcpy(&bits, &value, 8);
    return bits;
}
