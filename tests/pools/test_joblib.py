import pytest

from tests.pools.helpers import run_script


@pytest.mark.parametrize("imports", ["aiocomm, joblib", "joblib, aiocomm"])
def test_the_backend_is_there_whichever_is_imported_first(tmp_path, imports):
    script = f"""
        import importlib.resources, os, time
        import {imports}
        from joblib import Parallel, delayed

        def pids():
            return set(Parallel()(delayed(os.getpid)() for _ in range(20)))

        assert importlib.resources.files("joblib").joinpath("parallel.py").is_file()
        with joblib.parallel_config(backend="aiocomm", n_jobs=2):
            assert Parallel()(delayed(abs)(-n) for n in range(3000)) == list(range(3000))
            assert os.getpid() not in (used := pids() | pids() | pids()) and len(used) <= 2
            try:
                Parallel()([delayed(time.sleep)(1000), delayed(divmod)(1, 0)])
            except ZeroDivisionError:
                print("raised")
            print(*Parallel(return_as="generator")(delayed(abs)(-n) for n in range(3)))
        with joblib.parallel_config(backend="aiocomm", n_jobs=2, inner_max_num_threads=3):
            print(*Parallel()([delayed(os.getenv)("OMP_NUM_THREADS")]))
    """
    assert run_script(tmp_path, script) == "raised\n0 1 2\n3\n"


def test_scikit_learn_runs_on_it(tmp_path):
    script = """
        import os
        import aiocomm, joblib
        from sklearn.datasets import load_digits
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.model_selection import cross_validate

        def pid(*_):
            return os.getpid()

        def validate():
            model = RandomForestClassifier(5, random_state=0)
            scoring = {"accuracy": "accuracy", "pid": pid}
            return cross_validate(model, *load_digits(return_X_y=True), scoring=scoring)

        alone = validate()
        with joblib.parallel_config(backend="aiocomm", n_jobs=2):
            spread = validate()
        are_equal = (alone["test_accuracy"] == spread["test_accuracy"]).all()
        print(are_equal, pid() in spread["test_pid"])
    """
    assert run_script(tmp_path, script) == "True False\n"


def test_importing_aiocomm_loads_neither_joblib_nor_cloudpickle(tmp_path):
    script = "import aiocomm, sys; print({'joblib', 'cloudpickle'} & set(sys.modules))"
    assert run_script(tmp_path, script) == "set()\n"
