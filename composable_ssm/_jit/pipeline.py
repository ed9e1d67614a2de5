"""A numba pipeline that compiles kernels in a fraction of the default pipeline's time.

By default every function is optimized and turned into machine code, and then again inside each
caller, at every level of the call tree. Here that happens once, for the kernel that Python calls.
"""

import gc
import sys
from functools import cache
from typing import Any

from llvmlite import binding as llvm
from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import PassManager, register_pass

from .lowering import CompactLower

# The mangled prefix of the wrapper through which Python calls a kernel.
_WRAPPER_PREFIX = "_ZN7cpython"


class _KernelLibrary(JITCodeLibrary):
    """A function's LLVM IR for its callers and, if Python can call it, its machine code.

    The machine code has private copies of all callees. Shared symbols would resolve to whichever
    copy the process loaded first, and with fastmath the copies round differently.
    """

    unrolls_loops = False

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(ll_module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for function in self._shared_module.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"
        # Without a wrapper no function is reachable, so the optimizer discards them all.
        for function in self._final_module.functions:
            if not (function.is_declaration or function.name.startswith(_WRAPPER_PREFIX)):
                function.linkage = "internal"
        options = llvm.create_pipeline_tuning_options(speed_level=3 if self.unrolls_loops else 2)
        # Loops over states are short, so unrolling them costs compile time and gains no speed.
        options.loop_unrolling = self.unrolls_loops
        options.loop_interleaving = self.unrolls_loops
        options.loop_vectorization = True
        options.slp_vectorization = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(self._final_module, builder)
        builder.getModulePassManager().run(self._final_module, builder)


@register_pass(mutates_CFG=True, analysis_only=False)
class _CompactLowering(typed_passes.NativeLowering):
    _name = "composable_ssm_lowering"
    lowering_class = CompactLower


@cache
def _build_pass_manager() -> Any:
    """Return numba's passes, less those for closures, array expressions and typed containers."""
    manager = PassManager("kernel")
    for compiler_pass in (
        untyped_passes.TranslateByteCode,
        untyped_passes.FixupArgs,
        untyped_passes.IRProcessing,
        untyped_passes.DeadBranchPrune,
        untyped_passes.GenericRewrites,
        untyped_passes.ReconstructSSA,
        typed_passes.NopythonTypeInference,
        typed_passes.PreLowerStripPhis,
        _CompactLowering,
        typed_passes.NoPythonBackend,
    ):
        manager.add_pass(compiler_pass)
    manager.finalize()
    return manager


@cache
def _announce_compilation() -> None:
    """Say that compilation has started, once per process, if stderr is a terminal."""
    if sys.stderr is not None and sys.stderr.isatty():
        print(
            "composable_ssm is compiling its numerical code. Later runs load it from a cache.",
            file=sys.stderr,
        )


class KernelCompiler(Compiler):
    """The ``pipeline_class`` of kernels and of the functions that they call."""

    unrolls_loops = False

    def define_pipelines(self) -> list[Any]:
        return [_build_pass_manager()]

    def compile_extra(self, func: Any) -> Any:
        _announce_compilation()
        library = _KernelLibrary(self.state.targetctx.codegen(), func.__qualname__)
        library.unrolls_loops = self.unrolls_loops
        library.enable_object_caching()
        self.state.library = library
        # The compiler's many long-lived objects trigger collections that take a tenth of its time.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(func)
        finally:
            if was_collecting:
                gc.enable()


class UnrollingKernelCompiler(KernelCompiler):
    """The ``pipeline_class`` of kernels whose loops are long or have a constant length."""

    unrolls_loops = True
