/* The instructions of machine.c that only read and write registers. Bits above a value's width are arbitrary. */

static inline float as_float(u64 bits) { return (union { u32 bits; float value; }){bits}.value; }
static inline double as_double(u64 bits) { return (union { u64 bits; double value; }){bits}.value; }
static inline u64 of_float(float value) { return (union { float value; u32 bits; }){value}.bits; }
static inline u64 of_double(double value) { return (union { double value; u64 bits; }){value}.bits; }

static inline u64 extend(u64 value, int kind, int bits) {
    return kind == SIGNED ? (u64)((s64)(value << (64 - bits)) >> (64 - bits)) : value << (64 - bits) >> (64 - bits);
}

#define EACH(value) LANES out[l] = (value); break
#define OUTCOME(a, b) ((a) < (b) ? LESS : (a) == (b) ? EQUAL : (a) > (b) ? GREATER : UNORDERED)

#define FLOAT_INSTRUCTIONS(type, f)                                                                        \
    static void compute_##type(const Instruction *in, u64 *restrict out, u64 *x, u64 *y, u64 *z) {         \
        type a[32], b[32];                                                                                 \
        LANES a[l] = as_##type(x[l]), b[l] = as_##type(y[l]);                                              \
        switch (in->operation) {                                                                           \
        case ADD: EACH(of_##type(a[l] + b[l]));                                                            \
        case SUB: EACH(of_##type(a[l] - b[l]));                                                            \
        case MUL: EACH(of_##type(a[l] * b[l]));                                                            \
        case DIV: EACH(of_##type(a[l] / b[l]));                                                            \
        case FMA: EACH(of_##type(fma##f(a[l], b[l], as_##type(z[l]))));                                    \
        case NEG: EACH(of_##type(-a[l]));                                                                  \
        case ABS: EACH(of_##type(fabs##f(a[l])));                                                          \
        case RCP: EACH(of_##type(1 / a[l]));                                                               \
        case SQRT: EACH(of_##type(sqrt##f(a[l])));                                                         \
        case EX2: EACH(of_##type(exp2##f(a[l])));                                                          \
        case COPYSIGN: EACH(of_##type(copysign##f(b[l], a[l])));                                           \
        case SETP: EACH((OUTCOME(a[l], b[l]) & in->mode) != 0);                                            \
        default: fail("not a float instruction", 0);                                                       \
        }                                                                                                  \
    }
FLOAT_INSTRUCTIONS(float, f)
FLOAT_INSTRUCTIONS(double, )

#define INTEGER_INSTRUCTIONS(type, wide)                                                                   \
    static void compute_##type(const Instruction *in, u64 *restrict out, u64 *x, u64 *y, u64 *z) {         \
        const u32 bits = 8 * sizeof(type);                                                                 \
        type a[32], b[32];                                                                                 \
        LANES a[l] = x[l], b[l] = y[l];                                                                    \
        switch (in->operation) {                                                                           \
        case ADD: EACH(a[l] + b[l]);                                                                       \
        case SUB: EACH(a[l] - b[l]);                                                                       \
        case MUL: EACH(a[l] * b[l]);                                                                       \
        case MAD: EACH(a[l] * b[l] + z[l]);                                                                \
        case MUL_HI: EACH((wide)a[l] * b[l] >> bits);                                                      \
        case MAD_HI: EACH(((wide)a[l] * b[l] >> bits) + z[l]);                                             \
        case MUL_WIDE: EACH((wide)a[l] * b[l]);                                                            \
        case MAD_WIDE: EACH((wide)a[l] * b[l] + z[l]);                                                     \
        case DIV: EACH(b[l] ? (wide)a[l] / b[l] : -1);                                                     \
        case REM: EACH(b[l] ? (wide)a[l] % b[l] : -1);                                                     \
        case NEG: EACH(-a[l]);                                                                             \
        case ABS: EACH(a[l] < 0 ? -a[l] : a[l]);                                                           \
        case MIN: EACH(a[l] < b[l] ? a[l] : b[l]);                                                         \
        case MAX: EACH(a[l] > b[l] ? a[l] : b[l]);                                                         \
        case SHL: EACH((u32)y[l] < bits ? a[l] << (u32)y[l] : 0);                                          \
        case SHR: EACH((u32)y[l] < bits ? a[l] >> (u32)y[l] : a[l] < 0 ? (type)-1 : 0);                    \
        case BFE: EACH((u8)z[l] ? extend(a[l] >> (u8)y[l], in->kind, (u8)z[l]) : 0);                       \
        case CLZ: EACH(a[l] ? __builtin_clzll(a[l]) - (64 - bits) : bits);                                 \
        case SETP: EACH((OUTCOME(a[l], b[l]) & in->mode) != 0);                                            \
        default: fail("not an integer instruction", 0);                                                    \
        }                                                                                                  \
    }
INTEGER_INSTRUCTIONS(u32, u64)
INTEGER_INSTRUCTIONS(s32, s64)
INTEGER_INSTRUCTIONS(u64, unsigned __int128)
INTEGER_INSTRUCTIONS(s64, __int128)

/* The multi-word arithmetic by which the maths library reduces huge angles. */
static u32 with_carry(const Instruction *in, u64 a, u64 b, u64 c, u64 *carry) {
    u64 carried = in->mode & CARRY_IN ? *carry : 0;
    u64 total = in->operation == ADD   ? a + b + carried
                : in->operation == SUB ? a - b - carried
                                       : (in->operation == MAD ? (u32)(a * b) : a * b >> 32) + c + carried;
    if (in->mode & CARRY_OUT) *carry = total >> 32 & 1;
    return total;
}

/* A float that does not fit an integer saturates, and NaN becomes 0, or only its top bit if either type has 64. */
static u64 convert(const Instruction *in, u64 bits) {
    long double value = in->source_kind == FLOAT    ? (in->source_bits == 32 ? as_float(bits) : as_double(bits))
                        : in->source_kind == SIGNED ? (long double)(s64)extend(bits, SIGNED, in->source_bits)
                                                    : (long double)extend(bits, UNSIGNED, in->source_bits);
    if (in->mode & WHOLE) value = rintl(value);
    if (in->mode & SATURATE) value = value > 1 ? 1 : value > 0 ? value : 0;
    if (in->kind == FLOAT) return in->bits == 32 ? of_float(value) : of_double(value);
    long double end = ldexpl(1, in->bits - (in->kind == SIGNED)), start = in->kind == SIGNED ? -end : 0;
    if (value != value) return in->source_bits == 64 || in->bits == 64 ? (u64)1 << (in->bits - 1) : 0;
    return (u64)(__int128)(value < start ? start : value >= end ? end - 1 : value);
}

/* The nearest, and of two the even one. A carry out of the mantissa rightly raises the exponent, even to infinity. */
static inline u32 to_bfloat16(u32 bits) { return isnan(as_float(bits)) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; }

static void compute(Warp *warp, const Instruction *in, u32 active) {
    static const int roundings[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    Register out;
    u64 *target = OPERAND(0), *x = OPERAND(1), *y = OPERAND(2), *z = OPERAND(3);
    int rounding = in->operation == SETP ? RN : in->mode & 3;
    if (rounding != RN) fesetround(roundings[rounding]);
    switch (in->operation) {
    case MOV: EACH(x[l]);
    case AND: EACH(x[l] & y[l]);
    case OR: EACH(x[l] | y[l]);
    case XOR: EACH(x[l] ^ y[l]);
    case NOT: EACH(~x[l]);
    case SELP: EACH(z[l] & 1 ? x[l] : y[l]);
    case CVT_BF16X2: EACH(to_bfloat16(x[l]) << 16 | to_bfloat16(y[l]));
    case PACK: EACH((u32)x[l] | y[l] << 32);
    case UNPACK:
        LANES out[l] = y[l];
        ACTIVE_LANES x[l] = out[l] >> 32;
        break;
    case BFI:
        LANES {
            u64 field = (u8)z[l] < 64 ? (u64)(((unsigned __int128)1 << (OPERAND(4)[l] & 127)) - 1) << (u8)z[l] : 0;
            out[l] = (y[l] & ~field) | (x[l] << (z[l] & 63) & field);
        }
        break;
    case CVT:
        if (in->kind == FLOAT || in->source_kind == FLOAT) { EACH(convert(in, x[l])); }
        EACH(extend(extend(x[l], in->source_kind, in->source_bits), in->kind, in->bits));
    default:
        if (in->mode & (CARRY_IN | CARRY_OUT)) {
            ACTIVE_LANES out[l] = with_carry(in, (u32)x[l], (u32)y[l], (u32)z[l], warp->registers[CARRY] + l);
        } else if (in->kind == FLOAT) (in->bits == 32 ? compute_float : compute_double)(in, out, x, y, z);
        else if (in->kind == SIGNED) (in->bits == 32 ? compute_s32 : compute_s64)(in, out, x, y, z);
        else (in->bits == 32 ? compute_u32 : compute_u64)(in, out, x, y, z);
    }
    if (rounding != RN) fesetround(FE_TONEAREST);
    if (active == ~0u) memcpy(target, out, sizeof out);
    else ACTIVE_LANES target[l] = out[l];
}
