"""The steps from a built function to its report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsched.auto import cpu_of, gpu_of
from tensorsched.error import TVMError, call_user, user_facing
from tensorsched.report import stages
from tensorsched.report.arguments import Call
from tensorsched.report.cpu import OnCpu
from tensorsched.report.findings import worst
from tensorsched.report.gpu import OnGpu
from tensorsched.report.kernels import launched_kernels, loaded_kernels, with_launches_marked
from tensorsched.report.result import Report
from tensorsched.report.roofs import roofline, seconds_of
from tensorsched.report.sites import Sites
from tensorsched.report.work import Work
from tensorsched.runtime.function import Function, Origin
from tensorsched.tir.calls import fragment_call
from tensorsched.tir.stmt import Evaluate
from tensorsched.tir.walk import escaping_memory

_OVER_MEMORY = "The roof is that of main memory, so data that stays in a cache can pass it."
_OVER_ARITHMETIC = (
    "The roof is that of multiply-adds, and other operations are estimated, so they can pass it."
)


def _analyse(report: Report, function: Function, origin: Origin, call: Call) -> Work:
    found, target = Sites(with_launches_marked(origin.func), call.sizes), origin.target
    work = Work(found, call.array_bytes, target)
    report.bytes, report.operations = round(sum(work.bytes.values())), round(sum(work.operations.values()))
    report.tensor_operations = round(sum(work.products.values()))
    model: OnCpu | OnGpu
    if target.is_gpu:
        kernels = list(launched_kernels(function, found, target))
        report.kernels, model = [kernel for kernel, _ in kernels], OnGpu(work, gpu_of(target), kernels)
    else:
        model = OnCpu(work, cpu_of(target), function)
    suspects = [*model.suspects, *stages.stored_whole(work, model.costs)]
    if origin.outputs:
        suspects += stages.recomputed(origin.outputs, call.sizes, work, model.costs)
    report.findings = worst(suspects, model.costs)
    if uncertain := dict.fromkeys(site.stage for site in work.sites if site.place.is_uncertain):
        report.notes.append(
            f"Data decides how long the loops of {', '.join(uncertain)} are, so each is counted as one step."
        )
    calls = [site.stmt for site in work.sites if type(site.stmt) is Evaluate]
    if any(escaping_memory(each) and fragment_call(each) is None for each in calls):
        report.notes.append("What extern calls and atomics do is left out of the operations and findings.")
    return work


def _why_not_timed(function: Function, call: Call, work: Work | None) -> str:
    if function.refusal:
        return function.refusal
    if not call.device.exist:
        return f"this machine has no {call.device}."
    described = function.program.signature.parameters
    inputs = [x for x, y in zip(call.parameters, described, strict=True) if not getattr(y, "written", True)]
    integers = [each.name for each in inputs if each.dtype.is_integer]
    steers = work is None or any(
        site.place.is_uncertain or not all(map(site.can_follow, site.accesses)) for site in work.sites
    )
    if integers and steers and not call.given:
        return f"{', '.join(integers)} may hold indices, which cannot be made up. Give report the arguments."
    return ""


def _seconds(function: Function, call: Call) -> float:
    arguments = call.arguments()
    try:
        call_user(function.call, *arguments)
        call.device.sync()
    except TVMError as error:
        if call.given:
            raise
        raise TVMError(f"{error}\nThose were random arguments. Give report your own.") from None
    return seconds_of(lambda: function.call(*arguments), call.device)


@user_facing
def report_on(
    function: Function, arguments: Sequence[Any], sizes: Mapping[Any, Any] | None, run: bool
) -> Report:
    """See `Module.report`."""
    call, origin, work = Call(function, arguments, sizes), function.origin, None
    report = Report(function.program.name, str(origin.target if origin else call.device), call.named_sizes)
    if call.guessed:
        report.notes.append(f"{', '.join(x.name for x in call.guessed)}: guessed. Pass arrays or `sizes`.")
    if origin:
        work = _analyse(report, function, origin, call)
    else:
        report.bytes, report.kernels = sum(call.array_bytes.values()), loaded_kernels(function)
        report.notes.append(
            "A loaded library keeps no loops, so its operations, its launches and what holds it back "
            "cannot be told, and the bytes are those of its arguments. Ask the module that build returned."
        )
    if reason := _why_not_timed(function, call, work) if run else "":
        report.notes.append(f"It was not timed: {reason}")
    elif run:
        report.seconds = _seconds(function, call)
        factor_bytes = work.factor_bytes if work and report.tensor_operations else 0
        report.roofline = roofline(call.device, work.dtype if work else "float32", factor_bytes)
        if report.bound and report.shares[report.bound] > 1.1:
            report.notes.append(_OVER_MEMORY if report.bound == "memory" else _OVER_ARITHMETIC)
    return report
