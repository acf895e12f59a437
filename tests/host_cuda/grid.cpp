// Runs a grid on one host thread. The threads of a block are coroutines, which switch at barriers.
#include <ucontext.h>

struct Position { unsigned x, y; };
typedef void (*Kernel)(const void*);

static const unsigned MAX_THREADS = 256;
static ucontext_t scheduler, threads[MAX_THREADS];
static char stacks[MAX_THREADS][1 << 16];
static bool ended[MAX_THREADS];
static Kernel kernel;
static const void* arguments;

static void run_thread();

extern "C" {
Position threadIdx, blockIdx, gridDim;
typedef double (*Special)(double);
Special special_erfcx, special_erfinv, special_erfcinv, special_normcdf, special_normcdfinv;

void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

// A kernel is right only if the order makes no difference, so it is neither forwards nor backwards.
void launch(Kernel entry, const void* given, unsigned width, unsigned height, unsigned size, bool has_barriers) {
    kernel = entry, arguments = given, gridDim = {width, height};
    for (unsigned block = width * height; block--;) {
        blockIdx = {block % width, block / width};
        for (unsigned t = 0; has_barriers && t < size; t++) {
            getcontext(&threads[t]);
            threads[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
            threads[t].uc_link = &scheduler;
            makecontext(&threads[t], run_thread, 0);
            ended[t] = false;
        }
        do {
            for (unsigned turn = 0; turn < size; turn++) {
                threadIdx = {turn * 101 % size, 0};
                if (has_barriers) swapcontext(&scheduler, &threads[threadIdx.x]);
                else kernel(arguments);
            }
        } while (has_barriers && !ended[0]);
    }
}
}

static void run_thread() {
    kernel(arguments);
    ended[threadIdx.x] = true;
}
