"""The benchmarks' rotation, timing, summaries and publishing, with no GPU."""

import importlib
import json
import math
import os
import random
import re
import shutil
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import oxide.runtime as rt

ROOT = Path(__file__).parent.parent
MIB = 2**20


@pytest.fixture
def load(monkeypatch):
    """The benchmarks are scripts that import their neighbours."""
    monkeypatch.syspath_prepend(ROOT / "tests/benchmarks")
    return importlib.import_module


def result(case, ratio, peer="nvcc", host_bound=False, seconds=1e-4):
    ours = {"name": "Oxide", "seconds": seconds, "host_seconds": 1e-5, "rate": 1234.0}
    theirs = ours | {"name": peer, "seconds": seconds * ratio}
    facts = {"case": case, "unit": "GB/s", "ratio": ratio, "host_bound": host_bound}
    return facts | {"oxide": ours, "baseline": theirs, "target": 0.9, "met": ratio >= 0.9}


def document(**benchmarks):
    def outline(results):
        cases = len({r["case"] for r in results})
        return {"cases": cases, "median_targets": {}, "failures": [], "finished": True}

    return {
        "environment": {"GPU": "NVIDIA X1", "commit": "abc1234", "driver": "1.2"},
        "benchmarks": {name: outline(r) | {"results": r} for name, r in benchmarks.items()},
    }


PLAIN = [
    result("slow", 0.8),
    result("even", 1.0),
    result("outlier", 5.0),
    result("tiny", 9.0, host_bound=True),
    result("even", 1.5, "Numba"),
]


def test_a_summary_is_the_median_and_lowest_of_the_cases_that_are_not_host_bound(load):
    text = load("tables").section(document(plain=PLAIN), "plain")
    kernels, apart = text.split("Host-bound")
    assert "- Against nvcc, over 3 cases: median 1.000x; lowest 0.800x (slow)." in kernels
    assert "| slow | 1,234 GB/s | 0.800x, **missed** |  |" in kernels
    assert "tiny" not in kernels
    assert "| tiny | nvcc | 100.0 / 900.0 | 10.0 / 10.0 | 9.000x |" in apart
    assert text.endswith("Measured on X1, commit abc1234, with driver 1.2.")


def test_groups_are_reported_apart_with_a_capped_geometric_mean(load):
    large = [result(name, ratio) | {"group": "Large"} for name, ratio in (("a", 0.8), ("b", 100))]
    small = [result(name, 1.0) | {"group": "Small"} for name in "cd"]
    run = document(plain=large + small)
    run["benchmarks"]["plain"]["mean_targets"] = {"Large": {"nvcc": 2.5}}
    first, second = load("tables").section(run, "plain").split("**Small**")
    assert "capped at 5x, 2.000x (target 2.50x), **missed**; median 50.400x" in first
    assert "over 2 cases: median 1.000x" in second
    assert "| c |" not in first
    assert "| a |" not in second
    headline = load("tables").headline(run, "Label", "plain", "nvcc")
    assert headline[2:5] == ["50.40x (geometric mean 2.00x)", "0.80x", "2"]


def test_a_table_admits_to_cases_that_failed(load):
    run = document(plain=PLAIN)
    run["benchmarks"]["plain"]["cases"] = 6
    assert "Not measured: 2 of 6 cases" in load("tables").section(run, "plain")


@pytest.fixture
def pages(tmp_path):
    (tmp_path / "docs").mkdir()
    names = "README.md", "docs/performance.md"
    for name in names:
        shutil.copy(ROOT / name, tmp_path / name)
    return lambda: [(tmp_path / name).read_text("utf-8") for name in names]


def test_publishing_changes_only_the_chosen_benchmarks(load, pages, tmp_path):
    later = [result("later", 1.25) | {"group": "Later"}]
    run, (old_readme, old_page) = document(plain=PLAIN + later, conv=PLAIN), pages()
    for _ in range(2):
        load("publish").publish(run, ["plain"], tmp_path)
    readme, page = pages()
    changes = [
        new
        for old, new in zip(old_readme.splitlines(), readme.splitlines(), strict=True)
        if old != new
    ]
    assert [line.split(" | ", 1)[1] for line in changes] == [
        "nvcc | 1.00x | 0.80x | 3 | X1, commit abc1234 |",
        "nvcc | 1.25x | 1.25x | 1 | X1, commit abc1234 |",
        "Numba | 1.50x | 1.50x | 1 | X1, commit abc1234 |",
    ]
    before, after = old_page.split("<!-- plain -->")[0], old_page.split("<!-- /plain -->")[1]
    section = load("tables").section(run, "plain")
    assert page == f"{before}<!-- plain -->\n\n{section}\n\n<!-- /plain -->{after}"


def test_a_start_is_held_to_the_least_of_its_targets(load, pages, tmp_path):
    times = {"warm": [0.03, 0.04, 9], "cold": [1.0], "PyTorch": [0.06], "release": [2.5]}
    results = {"matmul": times | {"bundle": [0.02]}, "sum": times}
    results["small"] = {"warm": [0.014], "cold": [0.1]}
    imports = {"Oxide": [0.2], "release": [0.3]}
    run = document()
    run["benchmarks"]["start"] = {"imports": imports, "results": results, "finished": True}
    load("publish").publish(run, ["start"], tmp_path)
    for row in (
        "| matmul | 40.0 ms (target 30.0 ms), **missed** | 20.0 ms (target 40.0 ms) | 60.0 ms |",
        "| 60.0 ms | 1,000 ms (target 1,250 ms) |",
        "| sum | 40.0 ms (target 50.0 ms) |  | 60.0 ms |",
        "| small | 14.0 ms (target 15.0 ms) |  |  | 100 ms |  |",
        "| 200 ms (target 150 ms), **missed** | 300 ms |",
    ):
        assert row in pages()[1]


def test_an_unfinished_benchmark_is_not_published(load, pages, tmp_path):
    run, before = document(plain=PLAIN, conv=PLAIN), pages()
    run["benchmarks"]["conv"]["finished"] = False
    assert load("publish").complete(run) == ["plain"]
    with pytest.raises(ValueError, match="did not finish conv"):
        load("publish").publish(run, ["plain", "conv"], tmp_path)
    assert pages() == before


def test_every_benchmark_has_its_place_in_the_manual(load):
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    assert [name for name in load("run").BENCHMARKS if f"<!-- /{name} -->" not in page] == []


def test_a_comparison_tells_the_cards_drift_from_a_slower_kernel(load):
    before = document(plain=[result("drifted", 1.0), result("slower", 1.1)])
    after = [result("drifted", 1.0, seconds=1.05e-4), result("slower", 1.0, seconds=1.1e-4)]
    text = load("compare").compare(before, document(plain=after))
    assert "| drifted | 100.0 | 105.0 | +5.0% | +0.0% |" in text
    assert "| Worst |  |  | +10.0% | +10.0% |" in text


@pytest.mark.parametrize(
    ("inputs", "output", "sets"),
    [(0, 64, 1), (1, 1, 75), (64, 32, 2), (4, 256, 2), (150, 1, 1)],
)
def test_inputs_are_rotated_until_they_overflow_l2(load, inputs, output, sets):
    assert load("rotation").sets_needed(inputs * MIB, output * MIB, 50 * MIB) == sets


@pytest.mark.parametrize("job", [(os._exit, 3), (time.sleep, 60)], ids=["crash", "hang"])
def test_a_lost_worker_is_replaced(load, job):
    workers = load("workers")
    worker = workers.Worker()
    try:
        first = worker.call(60, os.getpid)
        with pytest.raises(workers.WorkerError, match="ValueError"):
            worker.call(60, math.sqrt, -1)
        assert worker.call(60, os.getpid) == first
        with pytest.raises(workers.WorkerLostError):
            worker.call(0.2, *job)
        assert worker.call(60, os.getpid) != first
    finally:
        worker.stop()


def test_a_failure_loses_only_its_case_and_results_are_saved_as_they_come(load, tmp_path):
    workers, path, saved = load("workers"), tmp_path / "results.json", []

    def call(timeout, job, *arguments):
        match job.__name__, arguments:
            case "outline", _:
                return {"cases": 4, "chosen": [0, 1, 2, 3]}
            case "compile_case", (_, 1):
                raise workers.WorkerLostError("crashed")
            case "measure", (_, 2):
                raise workers.WorkerError("wrong")
            case "measure", (_, index):
                saved.append(path.exists() and json.loads(path.read_text())["benchmarks"]["conv"])
                return [result(f"layer {index}", 1.0)], []

    run = load("run").run(["conv"], [SimpleNamespace(call=call)] * 2, path)
    conv = run["benchmarks"]["conv"]
    assert [r["case"] for r in conv["results"]] == ["layer 0", "layer 3"]
    assert conv["failures"] == ["case 1: crashed", "case 2: wrong"]
    assert saved[1] == conv | {"results": conv["results"][:1], "finished": False}
    assert json.loads(path.read_text()) == run


class SimulatedGpu:
    """A host's clock, and a stream whose work starts no sooner than it is queued."""

    def __init__(self):
        self.host = self.busy_until = 0.0

    def queue(self, seconds, host_seconds=0.0):
        self.host += host_seconds
        self.busy_until = max(self.busy_until, self.host) + seconds

    def event(self, enable_timing):
        def record(stream):
            self.queue(0)
            event.at = self.busy_until

        event = SimpleNamespace(record=record, elapsed_time=lambda end: 1e3 * (end.at - event.at))
        event.synchronize = lambda: setattr(self, "host", max(self.host, event.at))
        return event


@pytest.fixture
def gpu(load, monkeypatch):
    """Makes the harness keep its tensors on the host, and take its times from a `SimulatedGpu`."""
    import torch

    gpu = SimulatedGpu()
    monkeypatch.setattr(load("timing"), "time", SimpleNamespace(perf_counter=lambda: gpu.host))
    monkeypatch.setattr(load("harness"), "DEVICE", "cpu")
    for name, value in {
        "Event": gpu.event,
        "_sleep": lambda cycles: gpu.queue(cycles / 2e9),
        "current_stream": lambda: None,
        "current_device": lambda: 0,
        "get_device_properties": lambda _: SimpleNamespace(
            L2_cache_size=128, multi_processor_count=1
        ),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return gpu


@pytest.mark.torch
def test_a_case_is_checked_rotated_and_timed_without_the_host(load, monkeypatch, gpu):
    import torch

    harness, turns, failures = load("harness"), [], []
    monkeypatch.setattr(harness, "CHECKED_AT_ONCE", 5)

    def make_case():
        x, out = torch.rand(16), torch.empty(16)

        def contender(name, seconds, host_seconds, length=16):
            def call():
                turns.append((name, id(x)))
                out[:length] = x[:length]
                gpu.queue(seconds, host_seconds)

            return call

        baselines = [
            harness.Baseline("partial", contender("partial", 1e-4, 1e-5, length=15), 1.0),
            harness.Baseline("kernel", contender("kernel", 2e-4, 1e-5), 1.0),
            harness.Baseline("host", contender("host", 5e-5, 3e-4), 1.0),
        ]
        ours = contender("ours", 1e-4, 1e-5)
        return harness.Case("copy", 1, "GB/s", ours, baselines, [x], out, x.double(), atol=0)

    kernel, host = harness.measure(make_case, failures.append)
    (failure,) = failures
    assert "partial's element 15 of 16 is nan" in str(failure)
    assert (kernel["ratio"], kernel["host_bound"]) == (pytest.approx(2), False)
    assert (host["ratio"], host["host_bound"]) == (pytest.approx(0.5), True)
    for name in ("ours", "kernel", "host"):
        timed = [x for whose, x in turns if whose == name][1:-1]
        assert len(set(timed)) == kernel["sets"] == 3
        assert timed[3:] == timed[:-3]


@pytest.fixture
def untimed(load, monkeypatch, gpu):
    """Measures a case with its checks and no timing, and gives the results and the failures."""
    timing = load("timing").Timing((1e-6, 1e-6), (1e-5, 1e-5))
    monkeypatch.setattr(load("harness"), "interleave", lambda calls, *_: [timing] * len(calls))

    def measure(make_case):
        failures = []
        return load("harness").measure(make_case, failures.append), failures

    return measure


@pytest.mark.torch
def test_a_baseline_may_have_to_give_the_same_bits(load, untimed):
    import torch

    harness, out = load("harness"), torch.empty(4)
    baselines = [
        harness.Baseline("equal", lambda: out.fill_(0.0), None, same_bits=True),
        harness.Baseline("signed", lambda: out.fill_(-0.0), None, same_bits=True),
    ]
    case = harness.Case("zero", 1, "GB/s", out.zero_, baselines, [], out, torch.zeros(4))
    (result,), (failure,) = untimed(lambda: case)
    assert result["baseline"]["name"] == "equal"
    assert "bits differ from those of signed" in str(failure)


@pytest.mark.torch
def test_each_plain_kernel_passes_the_harness_on_tensors(load, monkeypatch, untimed):
    bench = load("bench_plain")
    assert (bench.SIZES | bench.UNSEEN_SIZES).keys() == bench.PROBLEMS.keys()
    # A C++ kernel that does nothing, which the harness must notice.
    monkeypatch.setattr(bench.nvcc, "bind", lambda *_: lambda: None)
    for name in bench.PROBLEMS:
        layout = "misaligned" * (name in bench.MISALIGNED)
        results, (failure,) = untimed(bench.Plain(name, 45**2, layout=layout))
        assert "nvcc's element" in str(failure)
        assert results[0]["baseline"]["name"] == "`coarsen=False`"
        assert not results[0]["host_bound"]


@pytest.mark.torch
def test_each_case_of_map_passes_the_harness(load, monkeypatch, untimed):
    bench = load("bench_map")
    monkeypatch.setattr(bench, "_compiled", lambda: bench.expression)
    for case in bench.CASES:
        results, failures = untimed(lambda case=case: case(side=64))
        assert (results[0]["baseline"]["name"], failures) == ("copy", [])


@pytest.mark.slow
@pytest.mark.torch
def test_each_kind_of_key_of_topk_passes_the_harness(load, untimed):
    for case in load("bench_topk").CASES:
        small = partial(case.func, 3, 60, 8, *case.args[3:], **case.keywords)
        results, failures = untimed(small)
        assert (len(results), failures) == (2, [])


@pytest.mark.slow
@pytest.mark.torch
def test_each_optimiser_step_passes_the_harness(load, untimed):
    for case in load("bench_optimizer_step").CASES[::2]:
        results, failures = untimed(lambda case=case: case(lengths=[*range(4, 200, 4)]))
        assert (len(results), failures) == (2, [])


@pytest.mark.slow
@pytest.mark.torch
def test_each_segmented_reduction_passes_the_harness(load, untimed):
    for case in load("bench_segmented").CASES:
        results, failures = untimed(lambda case=case: case(size=4000))
        assert (results[0]["baseline"]["name"], failures) == ("copy", [])


@pytest.mark.slow
@pytest.mark.torch
def test_each_selection_passes_the_harness(load, monkeypatch, untimed):
    bench = load("bench_select")
    monkeypatch.setattr(bench.cub, "bind", lambda _, x, out, count: lambda: out.copy_(x[x > 0]))
    for case in bench.CASES:
        results, failures = untimed(lambda case=case: case(size=2048))
        assert ("PyTorch" in [each["baseline"]["name"] for each in results], failures) == (True, [])


@pytest.mark.slow
@pytest.mark.torch
def test_each_histogram_passes_the_harness(load, monkeypatch, untimed):
    def counted(name, x, out, bins, low, high):
        return lambda: out.copy_(x.long().bincount(minlength=bins))

    bench = load("bench_histogram")
    monkeypatch.setattr(bench.cub, "bind", counted)
    for case in bench.CASES:
        small = [min(each, 256) if type(each) is int else each for each in case.args]
        results, failures = untimed(partial(case.func, *small, **case.keywords | {"size": 2048}))
        assert (bool(results), failures) == (True, [])


@pytest.mark.slow
@pytest.mark.torch
def test_drawn_reductions_and_scans_pass_the_harness(load, untimed):
    bench = load("bench_reduce_drawn")
    problems = {case.args[0].function: case.args[0] for case in bench.CASES}
    for problem in problems.values():
        small = problem._replace(shape=tuple(min(n, 30) for n in problem.shape))
        results, failures = untimed(lambda small=small: bench.case(small))
        assert (results[0]["baseline"]["name"], failures) == ("PyTorch", [])


class ModelledWorker:
    """Stands for a worker on a GPU whose kernels take the time that the model gives for `costs`."""

    def __init__(self, script, costs, noise):
        self.script, self.costs, self.noise, self.chance = script, costs, noise, random.Random(0)

    def call(self, timeout, function, *arguments):
        script, device = self.script, rt.DeviceInfo("sm_90a", 132)
        if function is script.device_info:
            return device
        product, names, is_timed = arguments
        options = {option.name: option for option in script.options_for(product, device)}
        samples = [script.Sample(product, *options[name][1:], 0) for name in names]
        times = script.predictor(samples, device.sm_count)(self.costs) if is_timed else []
        return [time * self.chance.lognormvariate(0, self.noise) for time in times]


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.slow
def test_the_matmuls_fit_recovers_the_constants_of_synthetic_timings(load, noise):
    script, chance = load("fit_matmul"), random.Random(1)
    true = script.Costs(*(cost * 2 ** chance.uniform(-0.5, 0.5) for cost in script.COSTS))
    samples, sm_count = script.measure(150, 0, [ModelledWorker(script, true, noise)] * 2)
    fitted = script.fit(samples, sm_count)
    assert script.quality(samples, sm_count, script.COSTS)[0] > 0.05
    assert script.quality(samples, sm_count, fitted)[0] < noise + 0.001
    unseen, _ = script.measure(40, 1, [ModelledWorker(script, true, 0)])
    assert script.quality(unseen, sm_count, fitted)[0] < 0.005
    if not noise:  # Noise hides the constants that are a small part of every time.
        assert fitted._asdict() == pytest.approx(true._asdict(), rel=0.02)


def test_the_matmuls_fit_reads_the_timings_that_it_saved(load, tmp_path, capsys):
    script = load("fit_matmul")
    worker = ModelledWorker(script, script.COSTS._replace(tile=1200), 0)
    script.save(tmp_path / "timings.json", *script.measure(20, 0, [worker]))
    script.main(["--load", str(tmp_path / "timings.json")])
    printed = capsys.readouterr().out
    assert float(re.search(r"^tile: float = (\S+)", printed, re.M)[1]) == pytest.approx(1200, 0.01)
    assert "fitted: error 0.0%" in printed


@pytest.mark.slow
def test_the_skinny_fit_explains_the_timings_of_a_slower_launch(load, capsys):
    script = load("fit_skinny")
    device = script.rt.DeviceInfo("sm_90a", 132)

    class SlowerWorker:
        def call(self, timeout, function, product=None, *_):
            if product is None:
                return device
            options = script.skinny.options(script.problem_of(product, device))
            return [time + 2000 for time, *_ in options]

    script.report(*script.measure(5, 0, [SlowerWorker()] * 2))
    present, fitted = map(float, re.findall(r"error (\S+)%", capsys.readouterr().out))
    assert present > 10 > 3 > fitted


@pytest.mark.slow
@pytest.mark.torch
def test_each_sort_passes_the_harness(load, monkeypatch, untimed):
    bench = load("bench_sort")
    # A CUB that does nothing, which the harness must notice.
    monkeypatch.setattr(bench.cub, "bind", lambda *_: lambda: None)
    for case in (case for case in bench.CASES if case.args[1] not in bench.ROW_LENGTHS[2:]):
        results, failures = untimed(lambda case=case: case(size=300))
        assert results[0]["baseline"]["name"] == "PyTorch"
        assert all("CUB's element" in str(failure) for failure in failures)
