# Open MPI's settings. Each yields to one that is already set, and none confines a job to one node.
# shellcheck shell=sh

# By default one or two ranks get one core each. preftune shares out a node's cores itself.
export OMPI_MCA_hwloc_base_binding_policy="${OMPI_MCA_hwloc_base_binding_policy-none}"
export PRTE_MCA_hwloc_default_binding_policy="${PRTE_MCA_hwloc_default_binding_policy-none}"

# Probing libfabric and UCX's memory hooks take 1.5 s of every start, and serve only RDMA networks.
if [ ! -d /sys/class/infiniband ] && [ ! -d /sys/class/cxi ]; then
  export OMPI_MCA_btl="${OMPI_MCA_btl-^ofi,openib}" UCX_MEM_EVENTS="${UCX_MEM_EVENTS-no}"
fi

if [ "$(id -u)" = 0 ]; then
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
fi
