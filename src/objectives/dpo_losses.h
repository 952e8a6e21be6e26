// DPO's losses, each as a function of one row.
#pragma once

#include "objectives/loss_type.h"
#include "objectives/pairs.h"
#include "objectives/settings.h"

namespace preftune::objectives {

struct DpoTerms {
  const ObjectiveSettings& settings;
  double mean_chosen_length;  // Over the batch.
  Pair logprobs;
  Pair reference;
  Pair gains;        // Log-probability less the reference's.
  Pair token_gains;  // Divided by each answer's length.
  Dual a;            // The chosen answer's reward: beta times its gain.
  Dual b;            // The rejected one's.
  Dual u;            // a - b
};

struct DpoLoss {
  LossType type;
  Dual (*of_row)(const DpoTerms&);
  // If set, gives two values a row, and each of the two is sorted over the batch. `of_row` then gets, as u, beta times
  // the difference of the values that have the same place.
  Pair (*sorted)(const DpoTerms&) = nullptr;
};

const DpoLoss& dpo_loss(std::string_view name);

}  // namespace preftune::objectives
