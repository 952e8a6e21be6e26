// Muon's orthogonalisation: five quintic Newton-Schulz iterations, which take a matrix's singular values to about 1.
#pragma once

#include "backend/device.h"

namespace preftune::optim {

// In place, on a dense matrix. `norm` is its Frobenius norm.
void orthogonalise(Device& device, const Tensor& matrix, double norm);

}  // namespace preftune::optim
