// The losses' row steps for fp32 logits without a softcap. `row_steps.py` compiles this and states the contracts.
//
// Each thread takes whole rows, and reads a row from memory once. Logits are in bits, with the row's peak at 0.
// Compile with -ffp-contract=off: a teacher equal to the student must give differences of exactly zero.

#include <omp.h>
#include <stdint.h>
#include <string.h>

namespace {

#if defined(__AVX512F__)
constexpr int64_t LANES = 16;
#elif defined(__AVX2__)
constexpr int64_t LANES = 8;
#else
constexpr int64_t LANES = 4;
#endif
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

constexpr float BANNED = -0x1p66f;
// Below this a value is lost in every sum, and as a denormal it would slow the matmuls that follow.
constexpr float NEGLIGIBLE = 0x1p-102f;
constexpr float LN2 = 0.693147180559945f;
// Sums run in fp32 over this many columns, and in float64 from there on.
constexpr int64_t RUN = 32 * LANES;

struct Rows {
    float* data;
    int64_t stride;
    float* operator[](int64_t row) const { return data + row * stride; }
};

struct Logits {
    Rows products;
    const float* bias;  // may be null
    float gain;         // from products to bits
};

struct Work {
    int64_t rows, vocab, threads;
    Rows scratch;  // two rows for each thread, each padded to a multiple of 16
    Rows sums;     // a row for each kind of sum
};

inline Floats all(float value) { return value - Floats{}; }

inline Floats load(const float* from) {
    Floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

inline void store(float* to, Floats values) { memcpy(to, &values, sizeof values); }

inline Floats load_some(const float* from, int64_t count, float padding) {
    if (count >= LANES) return load(from);
    Floats values = all(padding);
    memcpy(&values, from, 4 * count);
    return values;
}

inline void store_some(float* to, int64_t count, Floats values) {
    count >= LANES ? store(to, values) : (void)memcpy(to, &values, 4 * count);
}

inline double sum_of(Floats values) {
    double total = 0;
    for (int lane = 0; lane < LANES; lane++) total += values[lane];
    return total;
}

// For x <= 0, by Taylor's series around the nearest integer. NaN stays NaN.
inline Floats exp2(Floats x) {
    Floats clamped = x < -127 ? all(-127) : x;
    Floats shifted = clamped + 0x1.8p23f;  // which leaves the nearest integer in its lowest bits
    Floats f = clamped - (shifted - 0x1.8p23f);
    Floats series = f * 1.5252734e-5f + 1.5403530e-4f;
    series = (((series * f + 1.3333558e-3f) * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 2.4022651e-1f;
    Floats power = (Floats)(((Ints)shifted + 127) << 23);
    return ((series * f + LN2) * f + 1) * (x < -102 ? all(0) : power);
}

// log(own_share + share * other / own), by the series of atanh. Near agreement it keeps the digits of the difference.
inline Floats log_mixture(Floats own, Floats other, float share, float own_share) {
    Floats part = share / own, mixture = own_share + part * other;
    Ints exponent = ((Ints)mixture - (Ints)all(0.70710678f)) >> 23;
    Floats f = exponent == 0 ? part * (other - own) : (Floats)((Ints)mixture - (exponent << 23)) - 1;
    Floats s = f / (2 + f), s2 = s * s;
    Floats series = (((s2 * (2.f / 9) + 2.f / 7) * s2 + 2.f / 5) * s2 + 2.f / 3) * s2 + 2;
    return s * series + __builtin_convertvector(exponent, Floats) * LN2 + 0 * mixture;  // the last keeps a NaN
}

inline Floats without_small(Floats values, float least) {
    return (values <= least) & (values >= -least) ? all(0) : values;
}

// Calls `step(column, sums)` for each vector of a row, and adds to `totals` what the steps add to `sums`.
template <int COUNT, typename Step>
inline void sweep(int64_t vocab, double (&totals)[COUNT], Step step) {
    for (int64_t start = 0; start < vocab; start += RUN) {
        Floats sums[COUNT] = {};
        for (int64_t column = start; column < start + RUN && column < vocab; column += LANES) step(column, sums);
        for (int index = 0; index < COUNT; index++) totals[index] += sum_of(sums[index]);
    }
}

// One row of logits, copied to scratch space with its bias and padded with bans.
struct Row {
    float *values, gain, peak = -__builtin_inff();
    int64_t top = 0;  // a column that holds the peak

    Row(const Logits& logits, int64_t row, int64_t vocab, float* scratch) : values(scratch), gain(logits.gain) {
        const float *products = logits.products[row], *bias = logits.bias;
        Floats peaks = all(peak);
        Ints places = {};
        for (int64_t column = 0; column < vocab; column += LANES) {
            Floats x = load_some(products + column, vocab - column, -__builtin_inff());
            if (bias) x += load_some(bias + column, vocab - column, 0);
            Ints higher = x > peaks;
            peaks = higher ? x : peaks;
            places = higher ? Ints{} + (int32_t)column : places;
            store(scratch + column, x);
        }
        for (int lane = 0; lane < LANES; lane++)
            if (peaks[lane] > peak) peak = peaks[lane], top = places[lane] + lane;
        for (int64_t column = vocab; column % LANES; column++) scratch[column] = 4 * BANNED;
    }

    Floats bits(int64_t column) const { return (load(values + column) - peak) * gain; }
    float shift() const { return -peak * gain; }
};

template <typename Step>
inline void each_row(const Work& work, Step step) {
#pragma omp parallel for num_threads(work.threads) schedule(static)
    for (int64_t row = 0; row < work.rows; row++) {
        int thread = omp_get_thread_num();
        step(row, work.scratch[2 * thread], work.scratch[2 * thread + 1]);
    }
}

template <typename... Values>
inline void report(const Work& work, int64_t row, Values... values) {
    int index = 0;
    ((work.sums[index++][row] = values), ...);
}

// A row's gradient sums to zero. A dominant token takes its value from that, since its own has lost its digits.
template <typename Entry>
inline void write_gradient(float* grad, int64_t vocab, const Row& student, double total, float least, Entry entry) {
    double sum[1] = {};
    int64_t top = student.top;
    Ints lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    sweep(vocab, sum, [=](int64_t column, Floats* sums) {
        Floats values = without_small(entry(column), least);
        store_some(grad + column, vocab - column, values);
        sums[0] += lanes == (int32_t)(top - column) ? all(0) : values;
    });
    if (total < 2) grad[top] = -sum[0];
}

inline void reverse_kl(const Work& work, int64_t row, Row s, Row t, float* grad, bool mixed) {
    if (mixed) t.peak = 0, t.gain = 1;
    // Differences are taken from the top token's, or near agreement their sum would drown in cancellation.
    float top_gap = -(t.values[s.top] - t.peak) * t.gain;
    double totals[4] = {};
    sweep(work.vocab, totals, [=](int64_t column, Floats* sums) {
        Floats s_bits = s.bits(column), t_bits = t.bits(column);
        Floats mass = exp2(s_bits), gap = (s_bits - t_bits) - top_gap;
        store(s.values + column, mass), store(t.values + column, gap);
        sums[0] += mass, sums[2] += mass * s_bits, sums[3] += mass * gap;
        if (!mixed) sums[1] += exp2(t_bits);
    });
    auto [s_total, t_total, moment, gap] = totals;
    report(work, row, s_total, mixed ? 1 : t_total, moment, gap + top_gap * s_total, s.shift(), t.shift());
    float mean = gap / s_total;
    if (grad)
        write_gradient(grad, work.vocab, s, s_total, NEGLIGIBLE, [=](int64_t column) {
            return load(s.values + column) * (load(t.values + column) - mean);
        });
}

inline void forward_kl(const Work& work, int64_t row, Row s, Row t, float* grad, bool mixed) {
    double totals[4] = {};
    sweep(work.vocab, totals, [=](int64_t column, Floats* sums) {
        Floats s_bits = s.bits(column), s_mass = exp2(s_bits), t_bits = {}, t_mass = load(t.values + column);
        if (mixed) t_mass = t_mass < 0 ? all(0) : t_mass;  // the padding
        else t_bits = t.bits(column), t_mass = exp2(t_bits);
        store(s.values + column, s_mass), store(t.values + column, t_mass);
        sums[0] += s_mass, sums[1] += t_mass, sums[2] += s_mass * s_bits, sums[3] += t_mass * (t_bits - s_bits);
    });
    auto [s_total, t_total, moment, gap] = totals;
    report(work, row, s_total, t_total, moment, gap, s.shift(), mixed ? 0 : t.shift());
    float ratio = s_total / t_total;
    if (grad)
        write_gradient(grad, work.vocab, s, s_total, NEGLIGIBLE, [=](int64_t column) {
            return load(s.values + column) - load(t.values + column) * ratio;
        });
}

// Puts the row's masses in its place, and gives their sum and their moment.
inline void exponentiate(int64_t vocab, Row row, double (&totals)[2]) {
    sweep(vocab, totals, [=](int64_t column, Floats* sums) {
        Floats bits = row.bits(column), mass = exp2(bits);
        store(row.values + column, mass);
        sums[0] += mass, sums[1] += mass * bits;
    });
}

}  // namespace

extern "C" {

void kl(Work work, Logits student, Logits teacher, Rows grad, bool reverse, bool mixed) {
    each_row(work, [=](int64_t row, float* first, float* second) {
        Row s(student, row, work.vocab, first), t(teacher, row, work.vocab, second);
        (reverse ? reverse_kl : forward_kl)(work, row, s, t, grad.data ? grad[row] : nullptr, mixed);
    });
}

void jsd(Work work, Logits student, Logits teacher, Rows grad, double beta) {
    const float share = beta, own_share = 1 - beta, floor = 4 * NEGLIGIBLE;
    each_row(work, [=](int64_t row, float* first, float* second) {
        Row s(student, row, work.vocab, first), t(teacher, row, work.vocab, second);
        double s_totals[2] = {}, t_totals[2] = {}, gaps[2] = {};
        exponentiate(work.vocab, s, s_totals), exponentiate(work.vocab, t, t_totals);
        float ratio = s_totals[0] / t_totals[0];
        sweep(work.vocab, gaps, [=](int64_t column, Floats* sums) {
            Floats p = load(first + column) + floor, q = load(second + column) * ratio + floor;
            Floats term = p * log_mixture(p, q, share, own_share);
            store(second + column, term);
            sums[0] += term, sums[1] += q * log_mixture(q, p, own_share, share);
        });
        report(work, row, s_totals[0], t_totals[0], s_totals[1], gaps[0], gaps[1]);
        float mean = gaps[0] / s_totals[0];
        if (grad.data)
            write_gradient(grad[row], work.vocab, s, s_totals[0], 1024 * floor, [=](int64_t column) {
                return load(second + column) - load(first + column) * mean;
            });
    });
}

void mix(Work work, Logits teacher, Rows into, const int64_t* rows, const float* shares, bool reverse, bool overwrite) {
    each_row(work, [=](int64_t row, float* first, float*) {
        Row t(teacher, row, work.vocab, first);
        double totals[2] = {};
        sweep(work.vocab, totals, [=](int64_t column, Floats* sums) {
            Floats bits = t.bits(column), mass = exp2(bits);
            store(first + column, reverse ? bits : mass);
            sums[0] += mass, sums[1] += mass * bits;
        });
        report(work, row, totals[0], totals[1]);
        float share = reverse ? shares[row] : shares[row] / totals[0], *out = into[rows ? rows[row] : row];
        for (int64_t column = 0; column < work.vocab; column += LANES) {
            Floats earlier = overwrite ? all(0) : load_some(out + column, work.vocab - column, 0);
            store_some(out + column, work.vocab - column, earlier + load(first + column) * share);
        }
    });
}

void softmax(Work work, Logits logits, bool write_masses) {
    each_row(work, [=](int64_t row, float* first, float*) {
        Row x(logits, row, work.vocab, first);
        double totals[2] = {};
        exponentiate(work.vocab, x, totals);
        report(work, row, totals[0], totals[1], x.shift());
        if (write_masses) memcpy(logits.products[row], first, 4 * work.vocab);
    });
}
}
