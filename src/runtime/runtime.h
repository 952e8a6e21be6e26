// This rank's device, and its place in the mesh.
#pragma once

#include <memory>

#include "runtime/hardware.h"

namespace preftune::runtime {

class Runtime {
 public:
  // Collective.
  Runtime(Hardware hardware, const Layout& layout);

  const parallel::World& world() const { return hardware_.world(); }
  const Hardware& hardware() const { return hardware_; }
  Device& device() const { return hardware_.device(); }
  const Machine& machine() const { return hardware_.machine(); }
  // One whose rounding shows in the results from now on.
  void add_library(const std::string& name) { hardware_.add_library(name); }
  double peak_flops() const { return hardware_.peak_flops(); }
  const parallel::Mesh& mesh() const { return mesh_; }
  const Layout& layout() const { return layout_; }
  ParallelContext place() const { return {device(), mesh_, layout_}; }

  // Collective. Tells the user the ranks, the devices and the layout.
  void announce() const;

 private:
  Layout layout_;
  Hardware hardware_;
  parallel::Mesh mesh_;
};

}  // namespace preftune::runtime
