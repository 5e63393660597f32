// Enough of CUDA to run our kernels on a CPU. Thread blocks run one after another, and a block's
// threads are coroutines that take turns at barriers and at atomic operations.

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ thread_local
#define __ldcs(place) (*(place))
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffsll __builtin_ffsll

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

// Returns what `use` makes of the values of all the warp's lanes.
template <typename T, typename Use>
auto exchange(T value, Use use) {
    static T values[MOST_THREADS];
    values[threadIdx.x] = value;
    warp_barriers[threadIdx.x / 32].wait(32);
    const auto result = use(values + threadIdx.x / 32 * 32, threadIdx.x % 32);
    warp_barriers[threadIdx.x / 32].wait(32);
    return result;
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

static void __syncwarp() { emulator::warp_barriers[threadIdx.x / 32].wait(32); }

#define SHUFFLE(name, source) \
    template <typename T> \
    T name(unsigned, T value, unsigned n) { \
        return emulator::exchange(value, [=](T* all, unsigned lane) { return all[source]; }); \
    }
SHUFFLE(__shfl_sync, n)
SHUFFLE(__shfl_xor_sync, lane ^ n)
SHUFFLE(__shfl_down_sync, lane + n < 32 ? lane + n : lane)

static unsigned __ballot_sync(unsigned, bool vote) {
    return emulator::exchange(vote, [](bool* votes, unsigned) {
        unsigned mask = 0;
        for (int lane = 0; lane < 32; ++lane) mask |= (unsigned)votes[lane] << lane;
        return mask;
    });
}

#define __float_as_uint std::bit_cast<unsigned, float>
#define __uint_as_float std::bit_cast<float, unsigned>
#define __longlong_as_double std::bit_cast<double, long long>
#define __int_as_float std::bit_cast<float, int>

static void prefetch(const void*) {}

#if __CUDA_ARCH__ >= 800

static unsigned to_half(float value) {
    const int exponent = value ? std::max(ilogb(value), -14) : -14;
    if (exponent > 15 || value != value) return 0x7e00;
    const int fraction = rint(ldexp(fabs(value), 10 - exponent));
    return (value < 0) << 15 | (((exponent + 14) << 10) + fraction);
}

static float from_half(unsigned bits) {
    const int exponent = bits >> 10 & 31, fraction = (bits & 1023) + (exponent ? 1024 : 0);
    if (exponent == 31) return NAN;
    return ldexp(bits & 0x8000 ? -fraction : fraction, std::max(exponent, 1) - 25);
}

static unsigned pack_halves(float first, float second) {
    return to_half(first) | to_half(second) << 16;
}

// As PTX lays out m16n8k16.
static void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    std::array<float, 12> own;
    for (int i = 0; i < 12; ++i)
        own[i] = from_half((i < 8 ? a[i / 2] : b[i / 2 - 4]) >> i % 2 * 16);
    emulator::exchange(own, [&](std::array<float, 12>* lanes, unsigned lane) {
        for (int i = 0; i < 4; ++i)
            for (int k = 0; k < 16; ++k)
                c[i] += lanes[lane / 4 * 4 + k % 8 / 2][k / 8 * 4 + i / 2 * 2 + k % 2]
                      * lanes[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2][8 + k / 8 * 2 + k % 2];
        return true;
    });
}

// As PTX lays out m8n8k4.
static void mma(double (&c)[2], double a, double b) {
    emulator::exchange(std::pair(a, b), [&](std::pair<double, double>* lanes, unsigned lane) {
        for (int i = 0; i < 2; ++i)
            for (int k = 0; k < 4; ++k)
                c[i] += lanes[lane / 4 * 4 + k].first * lanes[(lane % 4 * 2 + i) * 4 + k].second;
        return true;
    });
}

#endif

template <typename T>
T min(T a, T b) { return a < b ? a : b; }

static double __dmul_rn(double a, double b) { return a * b; }

static long long __double_as_longlong(double value) {
    long long bits;
    memcpy(&bits, &value, 8);
    return bits;
}
