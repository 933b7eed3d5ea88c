/* Interprets decoded PTX (see decoder.py), one instruction for all 32 lanes of a warp at a time.

   It reports misaligned and out-of-bounds accesses, races in shared and in global memory, reads of undefined
   shared memory, divergent barriers, and warp-wide instructions that lack a lane. It does not model timing,
   flush-to-zero, or the error of approximate instructions. */
#include <fenv.h>
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int32_t s32;
typedef int64_t s64;
typedef u64 Register[32];

/* decoder.py reads these enumerations from this file. */
enum Operation {
    MOV, ADD, SUB, MUL, MAD, MUL_HI, MAD_HI, MUL_WIDE, MAD_WIDE, DIV, REM, NEG, ABS, MIN, MAX, AND, OR, XOR, NOT, SHL,
    SHR, BFE, BFI, CLZ, FMA, RCP, SQRT, EX2, COPYSIGN, SETP, SELP, CVT, CVT_BF16X2, PACK, UNPACK, LD, ST, BRA, RET, BAR,
    SHFL, MMA_TF32, MMA_BF16
};
enum Kind { UNSIGNED, SIGNED, FLOAT };
enum Space { GENERIC, SHARED, LOCAL, PARAM };
enum Rounding { RN, RZ, RM, RP };
enum Special { TID, NTID, CTAID_X, CTAID_Y, NCTAID_X, NCTAID_Y, CARRY, SPECIALS };
/* Bits of an instruction's mode. A comparison's mode is the set of outcomes for which it holds. */
enum Flag { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8, WHOLE = 16, SATURATE = 32, CARRY_IN = 64, CARRY_OUT = 128 };

/* A negative operand is a row of the constants. A guard of 0 means none. */
typedef struct {
    s32 operation, kind, bits, source_kind, source_bits, mode, count, offset, guard, negated, operands[14];
} Instruction;
/* Who last wrote and read a word. Threads are numbered through all launches, so nothing needs clearing. */
typedef struct { u32 writer, reader; } Touch;
typedef struct { u64 start, end; Touch *touches; } Region;
typedef struct {
    Instruction *code; Register *constants; u8 *parameters; Region *regions;
    u64 registers, parameter_bytes, shared_bytes, local_bytes, region_count, grid_x, grid_y, threads;
} Launch;
typedef struct { Register *registers; s32 pc[32], first_thread; u32 live, parked; } Warp;

#define WINDOW(space) ((u64)(space) << 56)
#define MAX_SHARED_BYTES (48 << 10)
#define LANES for (int l = 0; l < 32; l++)
#define ACTIVE_LANES for (u32 left = active, l; left && (l = __builtin_ctz(left), 1); left &= left - 1)
#define OPERAND(n) (in->operands[n] < 0 ? job->constants[~in->operands[n]] : warp->registers[in->operands[n]])

static const Launch *job;
static const Instruction *current;
static u8 shared[MAX_SHARED_BYTES], *local;
static Touch shared_touches[MAX_SHARED_BYTES / 4];
/* Shared memory numbers its threads anew after each barrier. An epoch's own number stands for several readers. */
static u32 launch_epoch, block_epoch, barrier_epoch, thread_count, block_threads, block;
u64 loaded_bytes; /* From global memory, by all threads of all launches. */
static jmp_buf failure;
static struct { char message[120]; s32 instruction; } fault;

static _Noreturn void fail(const char *what, int thread) {
    snprintf(fault.message, sizeof fault.message, "%s in block %u, thread %d", what, block, thread);
    fault.instruction = current - job->code;
    longjmp(failure, 1);
}

#include "arithmetic.h"

static inline int races(Touch *touch, u32 epoch, u32 thread, int writing) {
    int written = touch->writer >= epoch && touch->writer != thread;
    int read = touch->reader >= epoch && touch->reader != thread;
    if (writing) touch->writer = thread;
    else touch->reader = read ? epoch : thread;
    return written || (writing && read);
}

static const Region *region_of(u64 address) {
    u64 low = 0, high = job->region_count;
    while (high - low > 1) *(job->regions[(low + high) / 2].start <= address ? &low : &high) = (low + high) / 2;
    return job->regions + low;
}

static inline u8 *checked(u64 address, u32 size, int thread, int writing, const Region **region) {
    u64 at = address & (WINDOW(1) - 1);
    if (address & (size - 1)) fail("misaligned access", thread);
    switch (address >> 56) {
    case SHARED:
        if (at + size > job->shared_bytes) fail("shared access out of bounds", thread);
        for (Touch *touch = shared_touches + at / 4; touch < shared_touches + (at + size) / 4; touch++) {
            if (!writing && touch->writer < block_epoch) fail("read of undefined shared memory", thread);
            if (races(touch, barrier_epoch, barrier_epoch + 1 + thread, writing)) fail("shared memory race", thread);
        }
        return shared + at;
    case LOCAL:
        if (at + size > job->local_bytes) fail("local access out of bounds", thread);
        return local + thread * job->local_bytes + at;
    case PARAM:
        if (writing || at + size > job->parameter_bytes) fail("parameter access out of bounds", thread);
        return job->parameters + at;
    }
    if (address < (*region)->start || address >= (*region)->end) *region = region_of(address);
    if (address < (*region)->start || address + size > (*region)->end) fail("global access out of bounds", thread);
    if (!writing) loaded_bytes += size;
    Touch *touches = (*region)->touches + (address - (*region)->start) / 4;
    for (u32 word = 0; word < size / 4; word++)
        if (races(touches + word, launch_epoch, block_threads + thread, writing)) fail("global memory race", thread);
    return (u8 *)address;
}

/* Operand 0 is the address, and the values follow. */
static void access_memory(Warp *warp, const Instruction *in, u32 active) {
    const Region *region = job->regions;
    u64 *base = OPERAND(0), *values[4], width = in->bits / 8;
    int writing = in->operation == ST;
    for (int item = 0; item < in->count; item++) values[item] = OPERAND(1 + item);
    ACTIVE_LANES {
        u64 address = base[l] + in->offset;
        if (in->mode != GENERIC) address = WINDOW(in->mode) + (u32)address;
        u8 *cell = checked(address, width * in->count, warp->first_thread + l, writing, &region);
        for (int item = 0; item < in->count; item++, cell += width) {
            u64 *value = values[item] + l;
            if (!writing) *value = extend(width == 4 ? *(u32 *)cell : width == 8 ? *(u64 *)cell : *cell, in->kind, in->bits);
            else if (width == 4) *(u32 *)cell = *value;
            else if (width == 8) *(u64 *)cell = *value;
            else *cell = *value;
        }
    }
}

static void shuffle_butterfly(Warp *warp, const Instruction *in) {
    Register received;
    LANES {
        if ((u32)OPERAND(4)[l] != 31 || (u32)OPERAND(5)[l] != ~0u) fail("only whole-warp shuffles are emulated", l);
        received[l] = OPERAND(2)[l ^ (OPERAND(3)[l] & 31)];
    }
    LANES OPERAND(0)[l] = received[l], OPERAND(1)[l] = 1;
}

/* Element i of a fragment whose registers, from operand ``first`` on, hold two each, from low to high. */
#define BF16(first, i) as_float(OPERAND(first + i / 2)[l] >> i % 2 * 16 << 16)

/* The PTX manual's fragments of m16n8k16 with bfloat16, and of m16n8k8 with TF32, whose factors lose 13 low bits. */
static void multiply_fragments(Warp *warp, const Instruction *in) {
    float a[16][16], b[16][8];
    int depth = in->operation == MMA_BF16 ? 16 : 8;
    LANES if (in->operation == MMA_BF16) {
        for (int i = 0; i < 8; i++) a[l / 4 + (i < 2 || (4 <= i && i < 6) ? 0 : 8)][l % 4 * 2 + (i & 1) + (i < 4 ? 0 : 8)] = BF16(4, i);
        for (int i = 0; i < 4; i++) b[l % 4 * 2 + (i & 1) + (i < 2 ? 0 : 8)][l / 4] = BF16(8, i);
    } else {
        for (int i = 0; i < 4; i++) a[l / 4 + i % 2 * 8][l % 4 + i / 2 * 4] = as_float(OPERAND(4 + i)[l] & ~0x1fff);
        for (int i = 0; i < 2; i++) b[l % 4 + i * 4][l / 4] = as_float(OPERAND(8 + i)[l] & ~0x1fff);
    }
    LANES {
        float sums[4];
        for (int i = 0; i < 4; i++) {
            sums[i] = as_float(OPERAND(10 + i)[l]);
            for (int k = 0; k < depth; k++) sums[i] += a[l / 4 + i / 2 * 8][k] * b[k][l % 4 * 2 + i % 2];
        }
        for (int i = 0; i < 4; i++) OPERAND(i)[l] = of_float(sums[i]);
    }
}

static void set_pc(Warp *warp, u32 active, s32 pc) { LANES warp->pc[l] = active >> l & 1 ? pc : warp->pc[l]; }

/* Runs the lanes that stand at ``pc`` until they part, wait, or catch up with other lanes at ``limit``. */
static void run_lanes(Warp *warp, u32 together, s32 pc, s32 limit) {
    while (pc < limit) {
        const Instruction *in = current = job->code + pc++;
        u32 active = together;
        if (in->guard) {
            u32 holds = 0;
            LANES holds |= (u32)(warp->registers[in->guard][l] & 1) << l;
            if (!(active &= in->negated ? ~holds : holds)) continue;
        }
        switch (in->operation) {
        case BRA:
            if (active == together) { pc = in->offset; continue; }
            set_pc(warp, active, in->offset);
            return set_pc(warp, together & ~active, pc);
        case RET:
            warp->live &= ~active;
            return set_pc(warp, together, pc);
        case SHFL: case MMA_TF32: case MMA_BF16:
            if (active == ~0u) { (in->operation == SHFL ? shuffle_butterfly : multiply_fragments)(warp, in); continue; }
            /* fall through: the other lanes may yet arrive */
        case BAR:
            warp->parked |= active;
            set_pc(warp, active, pc - 1);
            return set_pc(warp, together & ~active, pc);
        case LD: case ST: access_memory(warp, in, active); continue;
        default: compute(warp, in, active);
        }
    }
    set_pc(warp, together, pc);
}

/* Until every lane has returned or waits at a barrier. The lanes that lag go first, so that paths rejoin. */
static void run_warp(Warp *warp) {
    for (;;) {
        u32 active = warp->live & ~warp->parked, together = 0;
        s32 pc = INT32_MAX, limit = INT32_MAX;
        if (!active) {
            active = warp->live;
            ACTIVE_LANES if (job->code[warp->pc[l]].operation != BAR) pc = warp->pc[l];
            if (pc == INT32_MAX) return;
            current = job->code + pc;
            LANES if (!(active >> l & 1) || warp->pc[l] != pc) fail("warp-wide instruction without", warp->first_thread + l);
            warp->parked = 0;
        }
        ACTIVE_LANES if (warp->pc[l] < pc) pc = warp->pc[l];
        ACTIVE_LANES if (warp->pc[l] == pc) together |= 1u << l; else if (warp->pc[l] < limit) limit = warp->pc[l];
        run_lanes(warp, together, pc, limit);
    }
}

static void run_block(Warp *warps, int count) {
    block_epoch = barrier_epoch += job->threads + 1;
    for (;;) {
        /* Backwards, like the blocks: a kernel must not lean on any order. */
        for (Warp *warp = warps + count; warp-- > warps;) run_warp(warp);
        s32 barrier = -1;
        for (Warp *warp = warps; warp < warps + count; warp++) LANES if (warp->live >> l & 1) barrier = warp->pc[l];
        if (barrier < 0) return;
        current = job->code + barrier;
        for (Warp *warp = warps; warp < warps + count; warp++) {
            LANES if (!(warp->live >> l & 1) || warp->pc[l] != barrier) fail("barrier without", warp->first_thread + l);
            warp->parked = 0;
            set_pc(warp, ~0u, barrier + 1);
        }
        barrier_epoch += job->threads + 1;
    }
}

/* Returns the fault, or null. Blocks are one-dimensional, of whole warps. Registers start with stale values. */
void *launch(const Launch *request) {
    static Register *registers;
    static u64 room;
    job = request;
    int count = job->threads / 32;
    if (count * job->registers > room) free(registers), registers = aligned_alloc(64, (room = count * job->registers) * sizeof(Register));
    local = realloc(local, job->threads * job->local_bytes + 1);
    if (barrier_epoch > 1u << 31) barrier_epoch = 0, memset(shared_touches, 0, sizeof shared_touches);
    barrier_epoch += 1024; /* Past the last launch's threads, which may have been more than this one's. */
    launch_epoch = ++thread_count;
    if (setjmp(failure)) return &fault;
    for (block = job->grid_x * job->grid_y; block--;) {
        Warp warps[32];
        for (int w = 0; w < count; w++) {
            warps[w] = (Warp){registers + w * job->registers, .first_thread = 32 * w, .live = ~0u};
            u64 specials[] = {32 * w, job->threads, block % job->grid_x, block / job->grid_x, job->grid_x, job->grid_y, 0};
            for (int special = 0; special < SPECIALS; special++)
                LANES warps[w].registers[special][l] = specials[special] + (special == TID ? l : 0);
        }
        block_threads = thread_count + 1, thread_count += job->threads;
        run_block(warps, count);
    }
    return NULL;
}
