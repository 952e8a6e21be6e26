// CUDA's store with the default cache policy. As nvcc does with its own, the build puts it before every .cu file.
#pragma once

template <class T>
void __stwb(T* address, T value) {  // NOLINT(bugprone-reserved-identifier): the name is CUDA's.
  *address = value;
}
