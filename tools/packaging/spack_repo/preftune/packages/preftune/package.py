# A recipe for Spack 1.0 or later. UNTESTED: nothing has been built with it.
from pathlib import Path

from spack.package import conflicts, depends_on, variant, version
from spack_repo.builtin.build_systems.cmake import CMakePackage
from spack_repo.builtin.build_systems.cuda import CudaPackage


class Preftune(CMakePackage, CudaPackage):  # type: ignore[misc]
    """Preference tuning of language models, on GPUs or CPUs, under MPI."""

    git = Path(__file__).resolve().parents[6].as_uri()  # The clone that holds this file.

    version("main", branch="main")

    variant("arrow", default=True, description="Read Parquet and Arrow files")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("cmake@3.25:", type="build")
    depends_on("git", type="build")
    depends_on("python@3.9:", type="run")
    depends_on("mpi@3:", type=("build", "link", "run"))
    depends_on("boost+program_options")
    depends_on("curl")
    depends_on("fmt@9:")
    depends_on("hdf5@1.10.7:~mpi")
    depends_on("highway@1.0.3:")
    depends_on("nlohmann-json@3.11:")
    depends_on("onednn@2.6: cpu_runtime=omp")
    depends_on("openssl@3:")
    depends_on("pcre2+jit")
    depends_on("utf8proc")
    depends_on("yaml-cpp@0.7:")
    depends_on("zlib-api")
    depends_on("zstd")
    depends_on("arrow@21:+parquet+snappy+zlib+zstd+lz4", when="+arrow")
    depends_on("cuda@12:", when="+cuda")
    for architecture in CudaPackage.cuda_arch_values:
        depends_on(f"nccl cuda_arch={architecture}", when=f"+cuda cuda_arch={architecture}")

    conflicts("%gcc@:11")
    conflicts("cuda_arch=none", when="+cuda", msg="name the GPUs, such as cuda_arch=80,90")

    def cmake_args(self) -> list[str]:
        arguments = [
            self.define_from_variant("PREFTUNE_CUDA", "cuda"),
            self.define("CMAKE_DISABLE_FIND_PACKAGE_Parquet", self.spec.satisfies("~arrow")),
        ]
        if self.spec.satisfies("+cuda"):
            arguments.append(self.define("CMAKE_CUDA_ARCHITECTURES", self.spec.variants["cuda_arch"].value))
            arguments.append(self.define("NCCL_ROOT", self.spec["nccl"].prefix))
        return arguments
