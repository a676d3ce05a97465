import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.transform import Apply, PassContext, Sequential, module_pass, prim_func_pass
from tensorsched.transform.context import builtin_pass
from tensorsched.transform.instrument import (
    PassTimingInstrument,
    PrintAfterAll,
    PrintBeforeAll,
    pass_instrument,
)

MODULE = tir.IRModule.from_expr(tir.PrimFunc([], tir.Evaluate(0)))


def mark(name, opt_level=0):
    return prim_func_pass(lambda func, mod, ctx: func.with_attr(name, 1), opt_level, name)


def marks(*passes):
    return list(Sequential(passes)(MODULE)["main"].attrs)


@pass_instrument
class Recorder:
    def __init__(self, refuses=()):
        self.events, self.refuses = [], refuses

    def enter_pass_ctx(self):
        self.events.append("enter")

    def exit_pass_ctx(self):
        self.events.append("exit")

    def should_run(self, mod, info):
        return info.name not in self.refuses

    def run_after_pass(self, mod, info):
        self.events.append(info.name)


def test_contexts_nest_and_belong_to_their_thread():
    with PassContext(opt_level=3, config={"tir.noalias": False}) as outer:
        with PassContext(opt_level=0):
            assert PassContext.current().config == {}
        assert PassContext.current() is outer
        assert outer.config == {"tir.noalias": False}
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(PassContext.current).result().opt_level == 2
    assert PassContext.current().opt_level == 2


def test_a_sequence_obeys_the_context_and_a_direct_call_does_not():
    passes = [mark("a"), mark("b", opt_level=3), mark("c")]
    assert marks(*passes) == ["a", "c"]
    with PassContext(required_pass=["b"], disabled_pass=["c", "no such pass"]):
        assert marks(*passes) == ["a", "b"]
        assert "c" in passes[2](MODULE)["main"].attrs


def test_nothing_turns_off_a_needed_pass():
    needed = builtin_pass("needed", lambda func: func.with_attr("needed", 1))
    extra = builtin_pass("extra", lambda func: func.with_attr("extra", 1), optional=True)
    names = ["needed", "extra", "sequential"]
    for context in (PassContext(disabled_pass=names), PassContext(instruments=[Recorder(names)])):
        with context:
            assert marks(Sequential([needed, extra])) == ["needed"]


def test_user_passes_by_phase():
    a, b, c = map(mark, "abc")
    context = PassContext(config={"tir.add_lower_pass": [(7, a), (1, b), (3, c)]})
    assert [context.user_passes(phase) for phase in range(4)] == [[], [b], [], [a, c]]


def test_passes_from_classes_and_decorators():
    @prim_func_pass(opt_level=1)
    class Tag:
        def __init__(self, key):
            self.key = key

        def transform_function(self, func, mod, ctx):
            return func.with_attr(self.key, ctx.opt_level)

    @module_pass(opt_level=0)
    def duplicate(mod, ctx):
        mod["copy"] = mod["main"]
        return mod

    tag = Tag("level")
    assert (tag.info.name, tag.info.opt_level, tag.key, duplicate.info.name) == (
        "Tag",
        1,
        "level",
        "duplicate",
    )
    assert Sequential([duplicate, tag])(MODULE)["copy"].attrs == {"level": 2}
    assert list(MODULE) == ["main"]


def test_instruments(capsys):
    recorder, timer = Recorder(["b"]), PassTimingInstrument()
    with PassContext(instruments=[recorder, timer]):
        marks(mark("a"), mark("b"))
    assert recorder.events == ["enter", "a", "sequential", "exit"]
    assert re.fullmatch(r"sequential: \d+us\n  a: \d+us", timer.render())
    with PassContext(instruments=[PrintBeforeAll(), PrintAfterAll()]):
        mark("a")(MODULE)
    assert capsys.readouterr().out == f"# Before a\n{MODULE}\n# After a\n{MODULE}\n"


def test_instruments_that_began_are_ended_when_another_fails():
    @pass_instrument
    class Broken:
        def enter_pass_ctx(self):
            raise KeyError("mine")

    recorder = Recorder()
    with pytest.raises(KeyError, match="mine"), PassContext(opt_level=0, instruments=[recorder, Broken()]):
        pass
    assert (recorder.events, PassContext.current().opt_level) == (["enter", "exit"], 2)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: PassContext(config={"tir.nothing": 1}), "no key 'tir.nothing'"),
        (lambda: PassContext(config={"tir.UnrollLoop": {"steps": 1}}), "auto_max_step"),
        (lambda: PassContext(config={"tir.UnrollLoop": 1}), "dictionary"),
        (lambda: PassContext(config={"tir.noalias": "yes"}), "bool"),
        (lambda: PassContext(config={"tir.add_lower_pass": [(1, print)]}), "prim_func_pass"),
        (lambda: PassContext(config={"tir.add_lower_pass": [(-1, mark("a"))]}), "0 to 3"),
        (lambda: PassContext(disabled_pass="a"), "list of names"),
        (lambda: PassContext(instruments=[Recorder]), "instance"),
        (lambda: Sequential([print]), "not a pass"),
        (lambda: prim_func_pass(dict), "transform_function"),
        (lambda: mark("a")(MODULE["main"]), "from_expr"),
        (lambda: Apply(lambda func: func.body)(MODULE), "must return a PrimFunc, but returned Evaluate"),
        (lambda: module_pass(lambda mod, ctx: None)(MODULE), "returned NoneType"),
    ],
)
def test_refusals(misuse, message):
    with pytest.raises(TVMError, match=message):
        misuse()
