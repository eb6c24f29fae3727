// Intel's AMX on a processor that lacks it. Each of its instructions raises SIGILL, and is decoded and carried out here,
// after Intel's manual. So the kernels' own machine code runs. Whatever would fault on the real thing aborts.
#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define REQUIRE(holds) ((holds) ? (void)0 : (fprintf(stderr, "AMX would fault: %s\n", #holds), abort()))

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} Shapes;

static __thread Shapes shapes;
static __thread uint8_t tiles[8][16][64];
static struct sigaction earlier;
_Atomic long products, configured_threads;

static void configure(const Shapes *given) {
    static const uint8_t zeros[14];
    REQUIRE(given->palette <= 1 && !given->start_row && !memcmp(given->reserved, zeros, sizeof zeros));
    for (int t = 0; t < 16; t++) {
        REQUIRE(given->bytes[t] <= (t < 8 ? 64 : 0) && given->rows[t] <= (t < 8 ? 16 : 0));
        REQUIRE(!given->bytes[t] == !given->rows[t]);
    }
    configured_threads += given->palette - shapes.palette;
    shapes = *given;
    memset(tiles, 0, sizeof tiles);
}

static int usable(int t) { return shapes.palette && t < 8 && shapes.rows[t] && shapes.bytes[t] % 4 == 0; }

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static float value(int t, int row, int i) {
    float wide = 0;
    memcpy((char *)&wide + 2, &tiles[t][row][2 * i], 2);
    return flushed(wide);
}

static void multiply(int c, int a, int b) {
    REQUIRE(usable(c) && usable(a) && usable(b) && c != a && c != b && a != b);
    REQUIRE(shapes.rows[c] == shapes.rows[a] && shapes.bytes[c] == shapes.bytes[b]);
    REQUIRE(shapes.bytes[a] == 4 * shapes.rows[b]);
    for (int m = 0; m < shapes.rows[c]; m++)
        for (int n = 0; n < shapes.bytes[c] / 4; n++) {
            float halves[2] = {0, 0}, total;
            for (int k = 0; k < 2 * shapes.rows[b]; k++)
                halves[k % 2] = flushed(fmaf(value(a, m, k), value(b, k / 2, 2 * n + k % 2), halves[k % 2]));
            memcpy(&total, &tiles[c][m][4 * n], 4);
            total = flushed(flushed(total) + flushed(halves[0] + halves[1]));
            memcpy(&tiles[c][m][4 * n], &total, 4);
        }
    products++;
}

static void carry_out(int signal, siginfo_t *info, void *context) {
    static const int NAMES[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    enum { PLAIN = 0, F3 = 2, F2 = 3 };
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (uint8_t *)registers[REG_RIP], *next = code + 5;
    REQUIRE(code[0] == 0xC4 && (code[1] & 0x1F) == 2 && !(code[2] & 0x84));
    int high = ~code[1] >> 5, prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3];
    int mode = code[4] >> 6, first = (code[4] >> 3 & 7) | (high & 4) << 1, second = (code[4] & 7) | (high & 1) << 3;
    int has_index = mode != 3 && second % 8 == 4;
    int64_t address = 0, stride = 0;
    if (has_index) {
        int index = (*next >> 3 & 7) | (high & 2) << 2;
        stride = index == 4 ? 0 : registers[NAMES[index]] << (*next >> 6);
        second = (*next++ & 7) | (high & 1) << 3;
    }
    if (mode != 3) {
        REQUIRE(mode || second % 8 != 5);  // Absolute addresses are valid, but not decoded here.
        address = registers[NAMES[second]] + (mode == 1 ? *(int8_t *)next : mode == 2 ? *(int32_t *)next : 0);
        next += mode * mode;
    }
    REQUIRE(opcode == 0x5C || !third);
    if (opcode == 0x49 && prefix == PLAIN && !first) {  // tilerelease, ldtilecfg
        configure(mode == 3 ? &(Shapes){0} : (Shapes *)(address + stride));
    } else if (opcode == 0x49 && prefix == F2 && mode == 3) {  // tilezero
        REQUIRE(usable(first));
        memset(tiles[first], 0, sizeof tiles[first]);
    } else if (opcode == 0x4B && prefix >= F3) {  // tileloadd, tilestored
        REQUIRE(usable(first) && has_index);
        for (int row = 0; row < shapes.rows[first]; row++) {
            void *memory = (void *)(address + row * stride), *tile = tiles[first][row];
            memcpy(prefix == F2 ? tile : memory, prefix == F2 ? memory : tile, shapes.bytes[first]);
        }
    } else {
        REQUIRE(opcode == 0x5C && prefix == F3 && mode == 3);  // tdpbf16ps
        multiply(first, second, third);
    }
    registers[REG_RIP] = (greg_t)next;
}

void begin(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = carry_out, .sa_flags = SA_SIGINFO}, &earlier); }

void end(void) { sigaction(SIGILL, &earlier, NULL); }
