// Muon, as torch.optim.Muon with Nesterov momentum and adjust_lr_fn="match_rms_adamw", so that one learning rate serves
// it and the AdamW that updates all else. Each named matrix is orthogonalised whole, on one rank, whatever the layout.
#pragma once

#include <string>

#include "optim/moments.h"

namespace preftune::optim {

// A hidden matrix has its momentum as the first moment, and no second.
std::unique_ptr<Moments> make_muon(const params::Parameters& parameters, const parallel::Mesh& mesh, Device& device,
                                   double momentum, const std::vector<std::string>& outer_modules);

}  // namespace preftune::optim
