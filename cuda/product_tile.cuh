// A block's tile of a matrix product. PlainTiles and MmaTiles are the two ways to compute it.
#pragma once

#include "cuda/matrix.cuh"

namespace preftune::cuda {

// Of out [m, n] (+)= a [m, k] b [k, n], where either factor may be stored transposed.
template <class Out, class T>
struct ProductTile {
  Matrix<Out> out;
  Matrix<T> a;
  Matrix<T> b;
  int m;
  int n;
  int k;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;
  int first_row = 0;
  int first_col = 0;
};

}  // namespace preftune::cuda
