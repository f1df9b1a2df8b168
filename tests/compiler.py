"""XLA's settings for the tests, whose thousands of tiny programs spend their time in LLVM.

The accuracy tests compile as users do, and so do all under `XLA_FLAGS= make test`.
"""

import jax

OPTIONS = {"xla_backend_optimization_level": (0, 3), "xla_cpu_parallel_codegen_split_count": (1, 32)}
"""Each option's quickest value, and its usual one."""

if jax.__version_info__ < (0, 11):  # Later releases drop the older emitters, which are three times as quick.
    OPTIONS["xla_cpu_use_fusion_emitters"] = False, True
