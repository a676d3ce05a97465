"""Which processor LLVM generates code for, and whether this machine can run that code."""

from __future__ import annotations

__lazy_modules__ = ["subprocess"]

import functools
import subprocess
import sys
from typing import Any, NamedTuple

from llvmlite import binding

from tensorsched.error import TVMError

# The extensions that LLVM uses unasked. A CPU may lack others, such as `pku`, and still run the code.
_USED_UNASKED = (
    *("sse", "ssse", "avx", "fma", "f16c", "bmi", "lzcnt", "popcnt", "movbe", "gfni", "xop", "tbm"),
    *("egpr", "ndd", "nf", "ccmp", "push2pop2", "neon", "sve", "fullfp16", "dotprod", "i8mm", "bf16"),
)
_TRIAL = """
import sys
sys.path[:] = sys.argv[4:]
from llvmlite import binding
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(sys.argv[1]).create_target_machine(*sys.argv[2:4])
machine.emit_object(binding.parse_assembly("define void @f() { ret void }"))
"""


class Processor(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def architecture(self) -> str:
        return str(binding.get_triple_parts(self.triple).Arch)

    @property
    def has_runtime(self) -> bool:
        """Whether the runtime's native code, which is written for 64-bit Linux, suits it."""
        return "64" in self.architecture and binding.get_triple_parts(self.triple).OS == "linux"

    def machine(self, level: int) -> Any:
        """A new LLVM target machine that makes position-independent code."""
        # LLVM tunes Intel cores for 256-bit vectors, but long arithmetic loops are faster at full width.
        tuning = "-prefer-256-bit" if self.architecture == "x86_64" else ""
        features = ",".join(filter(None, (tuning, self.features)))
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, features, level, reloc="pic", codemodel="small")


@functools.cache
def this_processor() -> Processor:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    features = binding.get_host_cpu_features().flatten()
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


@functools.cache
def find_processor(triple: str = "", cpu: str = "", features: str = "") -> Processor:
    """The processor that a target's -mtriple, -mcpu and -mattr describe. What is left out is as here."""
    here = this_processor()
    if not triple and cpu in ("", "native"):
        if not features:
            return here
        processor = here._replace(features=f"{here.features},{features}")
    else:
        processor = Processor(triple or here.triple, cpu, features)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    _try_out(processor)
    return processor


def _try_out(processor: Processor) -> None:
    """LLVM answers an unknown name by printing or aborting, so ask it in another process."""
    command = [sys.executable, "-I", "-S", "-c", _TRIAL, *processor, *sys.path]
    trial = subprocess.run(command, capture_output=True, text=True, check=False)
    complaints = trial.stderr.splitlines() or ["LLVM gave no reason"]
    unknown = [line.partition(" (ignoring")[0] for line in complaints if "not a recognized" in line]
    if trial.returncode or unknown:
        reason = unknown[0] if unknown else complaints[-1].removeprefix("RuntimeError: ")
        raise TVMError(
            f"LLVM cannot generate code for this target: {reason}. Check its -mtriple, -mcpu and -mattr, or "
            f"use plain 'llvm' for this machine (-mcpu={this_processor().cpu})."
        )


class Needs(NamedTuple):
    """What code asks of the machine that runs it."""

    triple: str
    features: tuple[str, ...]


def _features_here(signs: str) -> list[str]:
    """Of the extensions that LLVM uses unasked, those that this CPU has ("+"), lacks ("-"), or both."""
    features = this_processor().features.split(",")
    return [name[1:] for name in features if name[1:].startswith(_USED_UNASKED) and name[0] in signs]


def needs_of(processor: Processor, signs: str = "+-") -> Needs:
    if processor == this_processor():
        features = _features_here("+")
    elif processor.architecture == this_processor().architecture:
        features = _features_among(processor, _features_here(signs))
    else:
        features = [name[1:] for name in processor.features.split(",") if name.startswith("+")]
    return Needs(processor.triple, tuple(features))


@functools.cache
def vector_registers(processor: Processor) -> tuple[int, int]:
    """The bytes of one, and how many there are."""
    if processor.architecture != "x86_64":
        return 16, 32
    offered = needs_of(processor).features
    return (64, 32) if "avx512f" in offered else (32, 16) if "avx" in offered else (16, 16)


def why_unmet(needs: Needs) -> str:
    """What is said of code that this machine cannot run, or nothing if it can."""
    theirs, ours = (binding.get_triple_parts(each) for each in (needs.triple, this_processor().triple))
    if theirs.Arch != ours.Arch or theirs.OS not in (ours.OS, "unknown"):
        return f"is for {needs.triple}, but this machine is {this_processor().triple}"
    missing = [name for name in _features_here("-") if name in needs.features]
    return f"uses {', '.join(missing)}, which this CPU lacks" if missing else ""


@functools.cache
def why_not_runnable(processor: Processor) -> str:
    """Why this machine cannot run `processor`'s code, or nothing if it can."""
    if processor == this_processor() or not (reason := why_unmet(needs_of(processor, "-"))):
        return ""
    return f"This code {reason}. Save it for another machine, or build for plain 'llvm' to run it here."


def _features_among(processor: Processor, names: list[str]) -> list[str]:
    """LLVM does not list a CPU's features, but it inlines only into a caller that has all the callee's."""
    # The call keeps the inliner from waiving the rule, as it does for trivial functions.
    lines = ['define void @callee() { call void asm sideeffect "", ""()\n ret void }']
    for name in names:
        features = ",".join(filter(None, (processor.features, f"-{name}")))
        attributes = f'"target-cpu"="{processor.cpu}" "target-features"="{features}"'
        lines.append(f'define void @"{name}"() {attributes} {{ call void @callee()\n ret void }}')
    machine = processor.machine(1)
    with binding.create_context() as context, binding.parse_assembly("\n".join(lines), context) as module:
        module.triple = processor.triple
        builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
        builder.getModulePassManager().run(module, builder)
        return [name for name in names if "@callee" in str(module.get_function(name))]
