// The divergence of a student's next-token distribution p from a teacher's q, over this rank's share of the vocabulary.
// Their mixture is m = (1 - beta) p + beta q. The rules at the top of operations.h hold.
#pragma once

#include "backend/operations.h"

namespace preftune::op {

// A softmax of finite logits, which count as in LogitStatistics.
struct Distribution {
  Tensor logits;       // fp32 [tokens, share]
  Tensor log_sum_exp;  // fp32 [1, tokens], over the whole vocabulary
  float soft_cap = 0;
  float scale = 1;
};

// For each row, this share's part of KL(p, m), the sum of p log(p / m), and of KL(q, m). An empty share gives zeros.
struct DivergenceStatistics {
  enum Column : uint8_t { kStudentKl, kTeacherKl, kColumns };

  Tensor out;  // fp32 [tokens, kColumns]
  Distribution student;
  Distribution teacher;
  float beta = 0;
};

// The gradient of the student's raw logits, where that of its logits as they count is
//   weights[t] * (p - q)                             if beta is 0, which is that of weights[t] * KL(q, p)
//   weights[t] * p * (log(p / m) - student_kl[t])    otherwise, which is that of weights[t] * KL(p, q) if beta is 1,
//                                                    and else of weights[t] * (KL(p, m) + beta / (1 - beta) KL(q, m))
struct DivergenceGradient {
  Tensor out;  // T [tokens, share]; in fp32 it may be the student's logits themselves
  Distribution student;
  Distribution teacher;
  Tensor student_kl;  // fp32 [1, tokens]: KL(p, m) over the whole vocabulary
  Tensor weights;     // fp32 [1, tokens]
  float beta = 0;
};

}  // namespace preftune::op
