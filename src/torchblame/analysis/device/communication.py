"""Tells the kernels that communicate from those that compute."""

import polars as pl

# NCCL and RCCL, and libraries that only communicate.
_LIBRARIES = r"(?i)[nr]ccl|nvshmem|mscclpp"
_DEEP_EP = r"(deep_ep|dpsk::ep)::(\w+::)*(cached_)?(notify|dispatch|combine|barrier)"
# Custom kernels, as of torch's symmetric memory, vLLM, SGLang and TensorRT-LLM.
_COLLECTIVE = (
    r"(^|[^a-zA-Z])(all_?(reduce|gather|to_?all)|reduce_?scatter)"
    r"|All([Rr]educe|[Gg]ather|[Tt]o[Aa]ll)|ReduceScatter"
    r"|cross_device_reduce|quickreduce|multimem_"
)
# Inductor names a kernel after the operators around it. Threads of one kernel also "all-reduce".
_COMPUTE = r"(?i)^triton_[a-z]{3}_fused|(block|warp|thread|tile)_?all_?reduce|gemm|matmul"


def communicating(names: pl.Series) -> list[int]:
    """The ids of the names that a communication kernel would have."""
    name = pl.col("name")
    # Only the function's own name counts, not the types that it takes.
    function = name.str.replace_all("(anonymous namespace)::", "", literal=True)
    function = function.str.extract(r"^([^<(]*)")
    custom = function.str.contains(_COLLECTIVE) & ~function.str.contains(_COMPUTE)
    found = name.str.contains(_LIBRARIES) | function.str.contains(_DEEP_EP) | custom
    return names.to_frame("name").select(found.fill_null(False)).to_series().arg_true().to_list()
