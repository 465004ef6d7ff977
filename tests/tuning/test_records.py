import errno
import json
import multiprocessing
import os
import signal
import threading
import time
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tridnn
from tridnn.core.problem import Problem
from tridnn.planner.ranking import identity
from tridnn.tuning import records, store
from tridnn.tuning.records import Record, Result

WEIGHTS = Problem.parse("conv backward_weights bf16 x=128x64x28x28:last w=64x64x3x3:last padding=1")
FORWARD = Problem.parse("conv forward bf16 x=128x64x28x28:last w=64x64x3x3:last padding=1")
ARCH = "sm_80"


def allowed(problem, arch=ARCH):
    return [each for each in tridnn.explain(problem, arch) if each.refusal is None]


def choices(problem, arch=ARCH):
    return [(each.solver, each.config) for each in allowed(problem, arch)]


def record_of(problem, times=None, arch=ARCH):
    """By default, one that turns the heuristic's order round."""
    with tridnn.options(records=False):
        timed = zip(allowed(problem, arch), times or range(100, 0, -1), strict=False)
    results = tuple(Result(*identity(problem, each), "verified", float(time_us)) for each, time_us in timed)
    return Record(arch, problem.record_key, str(problem), 1.0, results)


def with_results(*results, problem="p"):
    return Record(ARCH, "key", problem, 1.0, results)


def only_file():
    (path,) = store.folder().glob("*/*.json")
    return path


def test_a_record_orders_the_candidates_of_its_own_architecture():
    heuristic, elsewhere = choices(WEIGHTS), choices(WEIGHTS, "gfx942")
    store.remember(record_of(WEIGHTS))
    assert choices(WEIGHTS) == heuristic[::-1]
    assert choices(WEIGHTS, "gfx942") == elsewhere


def test_the_users_records_lie_above_the_shipped(monkeypatch):
    heuristic, shipped = choices(WEIGHTS), record_of(WEIGHTS)
    monkeypatch.setattr(store, "shipped", lambda: {(ARCH, shipped.key): shipped})
    assert choices(WEIGHTS) == heuristic[::-1]
    store.remember(record_of(WEIGHTS, [5, 1, *[9] * 50]))
    assert choices(WEIGHTS)[:2] == [heuristic[1], heuristic[0]]


def test_shipped_records_are_read_from_exports_in_the_package(monkeypatch, tmp_path):
    (tmp_path / "sm_80.json").write_text(records.encode([record := record_of(WEIGHTS)]))
    monkeypatch.setattr(store, "SHIPPED", tmp_path)
    assert store.shipped.__wrapped__() == {(ARCH, record.key): record}


def test_no_shipped_record_is_out_of_date():
    for path in store.SHIPPED.glob("*.json"):
        for record in records.decode(path.read_bytes(), path.name):
            problem, best = Problem.parse(record.problem), record.quickest
            assert problem.record_key == record.key
            assert all(result.outcome != "rejected" for result in record.results)
            offered = [identity(problem, each) for each in tridnn.explain(problem, record.arch)]
            assert all((each.solver, each.solver_version, each.config) in offered for each in record.results)
            chosen = record.closest(*offered[0])
            assert chosen.time_us == best.time_us


@pytest.mark.parametrize(
    ("other", "shares"),
    [
        ("bf16 x=100x64x1000 w=64x64x3", True),
        ("bf16 x=65x64x513 w=64x64x3", True),
        ("bf16 x=64x64x1000 w=64x64x3", False),
        ("bf16 x=128x64x1025 w=64x64x3", False),
        ("fp16 x=128x64x1024 w=64x64x3", False),
        ("bf16 x=128x64x1024:last w=64x64x3", False),
        ("bf16 x=128x64x1024:misaligned w=64x64x3", False),
        ("bf16 x=128x64x1024 w=63x64x3", False),
        ("bf16 x=128x64x1024 w=64x64x3 stride=2", False),
        ("bf16 x=128x64x1024 w=64x64x3 bias=64", False),
    ],
)
def test_which_problems_share_a_record(other, shares):
    key = Problem.parse("conv forward bf16 x=128x64x1024 w=64x64x3").record_key
    assert (Problem.parse(f"conv forward {other}").record_key == key) == shares


def test_at_a_nearby_size_the_same_config_wins_or_else_the_closest():
    store.remember(record_of(FORWARD))
    assert choices(FORWARD.with_batch(100))[0] == choices(FORWARD)[0]

    small = WEIGHTS.with_batch(16)
    solver, config = next(each for each in choices(small) if each[0] == "atomic")
    store.remember(record_of(small, [1 if each == (solver, config) else 2 for each in choices(small)]))
    nearby_solver, nearby_config = choices(WEIGHTS.with_batch(12))[0]
    assert (nearby_solver, nearby_config.tile) == (solver, config.tile)
    assert config.splits / 2 < nearby_config.splits < config.splits


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("problem", [FORWARD, WEIGHTS], ids=str)
@pytest.mark.parametrize("limits", [{"deterministic": True}, {"workspace_limit": 0}], ids=str)
def test_a_record_allows_nothing_that_the_options_refuse(arch, problem, limits):
    with tridnn.options(**limits, records=False):
        before = set(choices(problem, arch))
    store.remember(record_of(problem, arch=arch))
    with tridnn.options(**limits):
        assert set(choices(problem, arch)) == before


def test_a_record_that_never_timed_the_heuristics_choice_leaves_it_first():
    heuristic, record = choices(WEIGHTS), record_of(WEIGHTS)
    results = tuple(result for result in record.results if result.solver == "implicit_gemm")
    store.remember(Record(ARCH, record.key, record.problem, 1.0, results))
    assert choices(WEIGHTS)[0] == heuristic[0]


@pytest.mark.parametrize("change", [('"solver": "', '"solver": "gone_'), ('"solver_version": ', '"solver_version": 9')])
def test_results_of_a_solver_that_is_gone_are_passed_over(change):
    heuristic = choices(WEIGHTS)
    store.remember(record_of(WEIGHTS))
    only_file().write_text(only_file().read_text().replace(*change))
    with warnings.catch_warnings(action="error"):
        assert choices(WEIGHTS) == heuristic


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"\xff\x00" * 50,
        lambda data: b"[" * 100_000,
        lambda data: b'{"version": 1, "x": ' + b"[" * 100_000,
        lambda data: data.replace(b'"time_us": 1', b'"time_us": -1'),
        lambda data: data.replace(b'"time_us"', b'"time"'),
        lambda data: data.replace(b'"version": 2', b'"version": 3'),
    ],
)
def test_a_bad_file_costs_one_warning_and_no_other_record(damage):
    heuristic = choices(WEIGHTS)
    store.remember(record_of(WEIGHTS))
    only_file().write_bytes(damage(only_file().read_bytes()))
    store.remember(other := record_of(FORWARD))
    with pytest.warns(RuntimeWarning, match="ignored") as caught:
        assert choices(WEIGHTS) == choices(WEIGHTS) == heuristic
        assert store.all_own() == [other]
        store.remember(record_of(WEIGHTS))
        assert choices(WEIGHTS) == heuristic[::-1]
    assert len(caught) == 1


def test_a_later_versions_record_is_not_overwritten():
    store.remember(record := record_of(WEIGHTS))
    only_file().write_text(later := json.dumps({"version": 3, "records": {"another": "shape"}}))
    path = only_file()
    store.remember(record)
    with pytest.warns(RuntimeWarning, match="version 3"):
        assert store.all_own() == [record]
    assert path.read_text() == later


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(monkeypatch, code):
    def fail_half_way(path, data):
        path.write_text(data[:40].decode())
        raise OSError(code, os.strerror(code))

    heuristic = choices(WEIGHTS)
    store.remember(saved := record_of(WEIGHTS, range(1, 100)))
    monkeypatch.setattr(Path, "write_bytes", fail_half_way)
    with pytest.warns(RuntimeWarning, match="cannot be saved") as caught:
        store.remember(record_of(WEIGHTS))
        store.remember(record_of(FORWARD))
    assert len(caught) == 1
    assert choices(WEIGHTS) == heuristic[::-1]  # it still serves this process
    assert store.all_own() == [saved]
    assert not list(store.folder().rglob("*.draft"))


def test_a_damaged_file_does_not_use_up_the_warning_that_records_are_lost(monkeypatch):
    store.save(record := with_results())
    only_file().write_text("{")
    with pytest.warns(RuntimeWarning, match="ignored"):
        store.all_own()
    monkeypatch.setattr(store, "write_atomically", lambda path, data: path.parent.write_bytes(data))
    with pytest.warns(RuntimeWarning, match="cannot be saved"):
        store.remember(record)


def test_a_cache_folder_that_is_a_file(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRIDNN_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(RuntimeWarning, match="cannot be saved") as caught:
        store.remember(record := record_of(WEIGHTS))
    assert (len(caught), store.own(ARCH, record.key)) == (1, record)


def test_other_files_in_the_folder_are_neither_read_nor_cleared():
    store.save(record := with_results())
    (export := store.folder() / "backup.json").write_text(records.encode([record]))
    assert store.all_own() == [record]
    assert store.clear() == 1
    assert list(store.folder().iterdir()) == [export]


def run_together(*jobs):
    """In forked processes, which only write files."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
        for process in processes:
            process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_eight_writers_lose_nothing():
    def writer(name):
        def write():
            warnings.simplefilter("error")
            for index in range(5):
                result = Result(name, 1, {"index": index}, "verified", 1.0)
                store.save(with_results(result))
                store.save(Record(ARCH, f"{name} {index}", "p", 1.0, (result,)))
                assert result in store.own(ARCH, "key").results

        return write

    assert run_together(*map(writer, "abcdefgh")) == [0] * 8
    assert len(store.all_own()) == 41
    assert len(store.own(ARCH, "key").results) == 40


def test_a_suspended_writer_stalls_nobody_and_loses_nothing(monkeypatch):
    rejected, other = Result("a", 1, {}, "rejected", None, "why", "p"), Result("b", 1, {}, "verified", 1.0)
    suspended, resume, write = threading.Event(), threading.Event(), Path.replace

    def pause(draft, path):
        if threading.current_thread() is writer:
            suspended.set()
            resume.wait()
        return write(draft, path)

    monkeypatch.setattr(Path, "replace", pause)
    writer = threading.Thread(target=store.save, args=[with_results(rejected)])
    writer.start()
    suspended.wait()
    started = time.monotonic()
    store.save(with_results(other))
    seconds = time.monotonic() - started
    resume.set()
    writer.join()
    assert seconds < 4
    assert sorted(store.own(ARCH, "key").results, key=lambda result: result.solver) == [rejected, other]


def test_saving_again_and_again_does_not_fill_the_folder():
    store.save(with_results(rejected := Result("a", 1, {}, "rejected", None, "why", "p")))
    for time_us in range(1, 20):
        store.save(with_results(timed := Result("b", 1, {}, "verified", time_us)))
    assert store.own(ARCH, "key").results == (timed, rejected)
    assert len(list(store.folder().rglob("*.json"))) == 2


def test_the_closest_config_is_found_by_its_fields():
    small, large = (Result("a", 1, {"split": split, "flat": False}, "verified", 1.0) for split in (4, 64))
    record = with_results(small, large)
    assert record.closest("a", 1, {"flat": False, "split": 12}) == small
    assert record.closest("a", 1, {"flat": True, "split": 24}) == large
    assert record.closest("a", 1, {"split_k": 4, "flat": False}) is None


def test_a_kill_in_mid_write_leaves_the_old_record():
    def die_half_way(path, data):
        path.write_text(data[:40].decode())
        os.kill(os.getpid(), signal.SIGKILL)

    def write():
        Path.write_bytes = die_half_way
        store.save(new)

    old, new = (with_results(Result("a", 1, {"c": 1}, "verified", time_us)) for time_us in (1.0, 2.0))
    store.save(old)
    assert run_together(write) == [-signal.SIGKILL]
    with warnings.catch_warnings(action="error"):
        assert store.all_own() == [old]
        store.remember(new)
        assert store.all_own() == [new]
    assert store.clear() == 1
    assert not list(store.folder().rglob("*.draft"))


def test_only_passing_on_the_same_problem_lifts_a_rejection():
    rejected, passed = Result("a", 1, {"c": 1}, "rejected", None, "why", "p"), Result("a", 1, {"c": 1}, "verified", 1.0)
    elsewhere = with_results(passed, problem="nearby").over(with_results(rejected))
    assert elsewhere.results == (rejected,)
    assert with_results(passed).over(elsewhere).results == (passed,)


def test_times_on_different_problems_are_never_mixed():
    first, second = Result("a", 1, {"c": 1}, "verified", 1.0), Result("b", 1, {"c": 1}, "verified", 2.0)
    assert with_results(second).over(with_results(first)).results == (second, first)
    assert with_results(second, problem="nearby").over(with_results(first)).results == (second,)


@settings(max_examples=25)
@given(st.dictionaries(st.text(), st.integers() | st.booleans()), st.text(), st.floats(0, 1e12))
def test_json_survives_a_round_trip(config, problem, time_us):
    record = with_results(Result("a", 1, config, "verified", time_us), problem=problem)
    assert records.decode(records.encode([record]).encode("utf-8-sig"), "test") == [record]
    assert record.closest("a", 1, config) == record.results[0]


def test_a_time_does_not_carry_over_to_a_config_with_another_switch():
    result = records.Result("tma", 1, {"splits": 3, "stream_k": False}, "verified", 1.0)
    assert result.has_flags_of({"splits": 2, "stream_k": False})
    assert not result.has_flags_of({"splits": 3, "stream_k": True})
