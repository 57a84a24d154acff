"""Functions, classes and globals of a script or a notebook, which no process can import."""

import pytest

from tests.pools.helpers import run_script


def test_a_script_needs_no_guard_and_runs_once(tmp_path):
    script = """
        import dataclasses, enum, functools, logging, pickle, threading, xml.dom.minidom
        import aiocomm

        print("started")
        lock, log = threading.Lock(), logging.getLogger("script")

        class Sign(enum.Enum):
            PLUS = 1

        @dataclasses.dataclass(frozen=True)
        class Point:
            x: int
            sign: Sign = Sign.PLUS

        class Moved(Point):
            def __repr__(self):
                return "moved " + super().__repr__()

        Point.default = Moved(0)

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        def main(point):
            with lock:
                log.debug(xml.dom.minidom.parseString("<a/>"))
                return pickle.loads(pickle.dumps(Moved(fibonacci(point.x), point.sign)))

        with aiocomm.Executor(1) as executor:
            result = executor.submit(main, Point(80)).result()
            print(result, type(result) is Moved, result.sign is Sign.PLUS)
            print(executor.submit(lambda: fibonacci.cache_info().currsize).result())
            print(executor.submit(fibonacci, 10).result())
    """
    assert run_script(tmp_path, script).splitlines() == [
        "started",
        "moved Moved(x=23416728348467685, sign=<Sign.PLUS: 1>) True True",
        "81",
        "55",
    ]


def test_what_pickle_cannot_copy_is_made_anew_and_sentinels_stay_themselves(tmp_path):
    script = """
        import contextvars, functools, threading, typing
        import aiocomm

        class Unset:
            pass

        MISSING, UNSET = object(), Unset()
        Id = typing.NewType("Id", int)
        local, variable = threading.local(), contextvars.ContextVar("variable", default=4)

        @functools.singledispatch
        def describe(value):
            return "any"

        @describe.register
        def _(value: int):
            return "int"

        def work(first=MISSING, second=UNSET):
            local.calls = getattr(local, "calls", 0) + 1
            return first is MISSING, second is UNSET, describe(Id(1)), variable.get(), local.calls

        with aiocomm.Executor(1) as executor:
            executor.submit(work).result()
            print(*executor.submit(work).result(), executor.submit(describe, "").result())
    """
    assert run_script(tmp_path, script) == "True True int 4 2 any\n"


def test_what_a_process_keeps_in_globals_stays_its_own(tmp_path):
    script = """
        import aiocomm

        model, calls, seen = None, 0, []

        def load(name):
            global model
            model = name

        def work(item):
            global calls
            calls += 1
            seen.append(item)
            return model, calls, len(seen)

        with aiocomm.Executor(1, initializer=load, initargs=["there"]) as executor:
            print(*executor.map(work, "ab"))
            load("here")
            print(executor.submit(lambda: work("c")).result(), calls, seen)
    """
    assert run_script(tmp_path, script).splitlines() == [
        "('there', 1, 1) ('there', 2, 2)",
        "('there', 3, 3) 0 []",
    ]


def test_each_call_sees_the_globals_and_code_of_its_moment(tmp_path):
    script = """
        import numpy as np
        import aiocomm

        class Settings:
            offset = 0

        def helper():
            return "old"

        def look():
            return scale, options["rate"], Settings.offset, helper()

        options, table = {}, np.zeros(1_000_000)
        with aiocomm.Executor(2) as executor:
            futures = []
            for scale in range(200):
                options["rate"] = Settings.offset = scale
                if scale == 100:
                    def helper():
                        return "new"
                futures.append(executor.submit(look))
            for n, future in enumerate(futures):
                assert future.result() == (n, n, n, "old" if n < 100 else "new"), future.result()
            for n in range(5):
                table[-1] = n
                assert executor.submit(lambda: table[-1]).result() == n
            del scale
            print(repr(executor.submit(look).exception()))
    """
    assert run_script(tmp_path, script) == """NameError("name 'scale' is not defined")\n"""


def test_a_global_that_cannot_be_sent_matters_only_when_it_is_used(tmp_path):
    script = """
        import sqlite3
        import aiocomm

        database = sqlite3.connect(":memory:")

        def connect():
            global database
            database = sqlite3.connect(":memory:")

        def work(uses_it):
            return database.execute("select 1").fetchone() if uses_it else "unused"

        with aiocomm.Executor(1) as executor:
            print(executor.submit(work, False).result())
            print(*executor.submit(work, True).exception().__notes__)
        with aiocomm.Executor(1, initializer=connect) as executor:
            print(executor.submit(work, True).result())
        database.close()
    """
    unused, note, result = run_script(tmp_path, script).splitlines()
    assert (unused, result) == ("unused", "(1,)")
    assert "'database' could not be sent" in note and "sqlite3.Connection" in note


@pytest.mark.parametrize("target", ["work", "lambda: __import__('unguarded')"])
def test_a_module_that_starts_a_pool_when_imported_gets_an_error(tmp_path, target):
    (tmp_path / "unguarded.py").write_text(
        "import aiocomm\n"
        "def work(): pass\n"
        "with aiocomm.Executor(1) as executor:\n"
        f"    executor.submit({target}).result()\n"
    )
    script = """
        try:
            import unguarded
        except RuntimeError as error:
            print(error)
    """
    assert '`if __name__ == "__main__":`' in run_script(tmp_path, script)


def test_modules_may_hold_an_executor_come_late_or_be_off_the_path(tmp_path):
    (tmp_path / "service.py").write_text(
        "import aiocomm\nexecutor = aiocomm.Executor(1)\ndef work(): return 'service'\n"
    )
    for name in "late", "hidden":
        (tmp_path / f"{name}_folder").mkdir()
        (tmp_path / f"{name}_folder" / f"{name}.py").write_text(
            f"NAME = {name!r}\nclass Result(str): pass\ndef work(): return Result(NAME)\n"
        )
    script = """
        import importlib.util, sys
        import service

        print(service.executor.submit(service.work).result())
        sys.path.append("late_folder")
        import late
        spec = importlib.util.spec_from_file_location("hidden", "hidden_folder/hidden.py")
        hidden = sys.modules["hidden"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)
        for module in late, hidden:
            result = service.executor.submit(module.work).result()
            print(result, type(result) is module.Result)
    """
    assert run_script(tmp_path, script) == "service\nlate True\nhidden True\n"


def test_calls_finish_and_print_at_exit_and_may_have_pools_of_their_own(tmp_path):
    script = """
        import aiocomm

        def square(number):
            return number * number

        def outer():
            with aiocomm.Executor(1) as inner:
                print(__debug__, sum(inner.map(square, range(4))))

        aiocomm.Executor(1).submit(outer)
    """
    assert run_script(tmp_path, script, "-O") == "False 14\n"


def test_a_script_s_child_of_multiprocessing_may_have_a_pool(tmp_path):
    script = """
        import multiprocessing
        import aiocomm

        class Box(list):
            pass

        def work():
            return Box([1])

        def child():
            with aiocomm.Executor(1) as executor:
                print(type(executor.submit(work).result()) is Box)

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=child).start()
    """
    assert run_script(tmp_path, script) == "True\n"


def test_a_notebook_s_cells_may_be_run_again(tmp_path):
    script = """
        import traceback
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        for cell in [
            "import aiocomm, traceback; pool = aiocomm.Pool(1); await pool.start()",
            "class Model:\\n    def predict(self): return 1",
            "old = Model()",
            "class Model:\\n    def predict(self): return 2",
            "print(await pool.call(old.predict), await pool.call(Model().predict))",
            "def broken():\\n    return 1 / 0  # in a cell",
            "try: await pool.call(broken)\\n"
            "except ZeroDivisionError as error: print('# in a cell' in str(error.__cause__))",
            "await pool.close()",
        ]:
            shell.run_cell(cell).raise_error()
    """
    assert run_script(tmp_path, script) == "1 2\nTrue\n"
