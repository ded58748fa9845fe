// Reads block-quantized weights. A line is p.blocks blocks of 2^p.block_shift codes of BITS bits, the first in the
// lowest bits of a word. A weight is (code - zero point) * scale, with one scale and one zero point for each block.
//
// The zero points are absent (the middle code), packed like the codes with each line padded to whole bytes, or floats.
#ifndef LOAD  // A kernel with two weights declares the tensors itself, and says how to read them.
#define LOAD(t, at) t##_load(at)
INPUT(codes)
INPUT(scales)
#ifdef zeros_DTYPE
INPUT(zeros)
#endif
#endif

real scale_at(uint line, uint position) { return real(LOAD(scales, line * p.blocks + (position >> p.block_shift))); }

// A zero point is read in two steps, so that a kernel can do other work while it loads.
#if FLOAT_ZEROS
#define StoredZero real
#else
#define StoredZero int
#endif

StoredZero stored_zero_at(uint line, uint position) {
    uint block = position >> p.block_shift;
#ifndef zeros_DTYPE
    return 0;
#elif BITS == 4 && !FLOAT_ZEROS
    return LOAD(zeros, line * ceil_divide(p.blocks, 2) + block / 2);
#else
    return StoredZero(LOAD(zeros, line * p.blocks + block));
#endif
}

real zero_point(StoredZero stored, uint position) {
#ifndef zeros_DTYPE
    return real(1 << BITS - 1);
#elif BITS == 4 && !FLOAT_ZEROS
    return real(stored >> (position >> p.block_shift) % 2 * 4 & 15);
#else
    return real(stored);
#endif
}

const uint PER_WORD = 32 / BITS;
uint word_at(uint line, uint position) { return line * ((p.blocks << p.block_shift) / PER_WORD) + position / PER_WORD; }

// Code i of a word, less its zero point. i must be a constant.
real code_of(uint word, uint i, real zero) {
    uint bit = i * BITS % 16, bits = word >> i * BITS / 16 * 16 & (1 << BITS) - 1 << bit;
#if FLOAT_ZEROS
    return real(bits >> bit) - zero;
#else
    // GPUs convert integers slowly. In the mantissa of the right power of two, a code counts in ones where it lies.
    float power = float(1 << 23 - bit);
    return real(uintBitsToFloat(floatBitsToUint(power) | bits) - (power + float(zero)));
#endif
}

// The V codes from a position that is a multiple of V, less their zero point.
void codes_at(uint line, uint position, out real4 fours[V / 4]) {
    uint words[(V + PER_WORD - 1) / PER_WORD];
    UNROLLED(i, words.length()) words[i] = uint(LOAD(codes, word_at(line, position) + i));
    if (V < PER_WORD) words[0] >>= position % PER_WORD * BITS;
    real zero = zero_point(stored_zero_at(line, position), position);
    UNROLLED(i, V) fours[i / 4][i % 4] = code_of(words[i / PER_WORD], i % PER_WORD, zero);
}
