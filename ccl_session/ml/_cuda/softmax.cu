// Each row's terms in a logistic regression. `logits` has a line of `n` for each class, to which
// its intercept is added. A single line is that of class 1, and class 0 then has the logit 0.

#define LOGITS double* logits, i64 lines, i64 n, const double* intercepts

struct Softmax {
    double top, log_total;

    __device__ Softmax(LOGITS, i64 row) {
        // The greatest term, which is 1, stays out of the sum, so that small ones are not lost.
        double others = 0;
        top = lines == 1 ? 0 : -INFINITE;
        for (i64 line = 0; line < lines; ++line) {
            const double logit = logits[line * n + row] + intercepts[line];
            const double ratio = exp(-fabs(logit - top));
            others = logit > top ? (others + 1) * ratio : others + ratio;
            top = fmax(top, logit);
        }
        log_total = log1p(others);
    }

    __device__ double log_probability(double logit) const { return logit - top - log_total; }
};

// Replaces the logits with the derivatives of the weighted loss.
KERNEL loss_and_errors(LOGITS, const i64* codes, const double* weights, double* losses) {
    FOR_EACH(row, n) {
        const Softmax softmax(logits, lines, n, intercepts, row);
        double log_truth = softmax.log_probability(0);
        for (i64 line = 0; line < lines; ++line) {
            const double log_p = softmax.log_probability(logits[line * n + row] + intercepts[line]);
            const bool is_true = codes[row] == line + (lines == 1);
            if (is_true) log_truth = log_p;
            logits[line * n + row] = (exp(log_p) - is_true) * weights[row];
        }
        losses[row] = -log_truth * weights[row];
    }
}

KERNEL curvature_weights(LOGITS, const double* weights, double* out) {
    FOR_EACH(row, n) {
        const Softmax softmax(logits, lines, n, intercepts, row);
        double sum = 0;
        for (i64 line = 0; line < lines; ++line) {
            const double log_p = softmax.log_probability(logits[line * n + row] + intercepts[line]);
            sum -= exp(log_p) * expm1(log_p);
        }
        out[row] = sum / lines * weights[row];
    }
}
