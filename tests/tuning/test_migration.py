"""Records that tridnn 0.2.0 wrote open whole, and pick the same kernels.

version_1/export.json has a record for each solver, with made-up times in which that solver wins. picks.json has each
record's file name in the cache, and what 0.2.0 picked and rejected under it: each a solver, by today's name, and the
values of its config.
"""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import tridnn
from tridnn.cli import main
from tridnn.core.problem import Problem
from tridnn.ops.conv.solvers.sm90 import cost_model
from tridnn.planner.ranking import identity
from tridnn.tuning import migration, records, store
from tridnn.tuning.records import Result, config_fields

EXPORT = Path(__file__).with_name("version_1") / "export.json"
RECORDS = json.loads(EXPORT.read_text())["records"]
PICKS = json.loads(EXPORT.with_name("picks.json").read_text())


def fill_cache():
    store.folder().mkdir(parents=True)
    for record, entry in zip(RECORDS, PICKS, strict=True):
        (store.folder() / entry["file"]).write_text(json.dumps({"version": 1, "records": [record]}))


def import_export():
    assert CliRunner().invoke(main, ["db", "import", str(EXPORT)]).exit_code == 0


def heuristic(problem, arch):
    with tridnn.options(records=False):
        return [each for each in tridnn.explain(problem, arch) if each.refusal is None]


def described(candidate):
    return candidate.solver, list(config_fields(candidate.config).values())


# By the end of a problem's text.
NEW_SPLITS = {"groups=8": ("atomic", [16, 128, 64, 4, 3, 5]), "groups=96": ("split_k", [16, 16, 64, 4, 3, 4])}


def is_new(problem, candidate):
    """0.2.0 had no such config. It shares the rejection of the nearest that there was."""
    has_new_switch = getattr(candidate.config, "halo", False) or getattr(candidate.config, "stream_k", False)
    is_192_wide = getattr(candidate.config, "block_n", None) == 192
    is_new_solver = candidate.solver == "widened" or (candidate.solver == "split_k" and "weights" not in problem)
    return has_new_switch or is_192_wide or is_new_solver or described(candidate) == NEW_SPLITS.get(problem.split()[-1])


def joins_samples(problem):
    """Such a batch norm now tiles one run of pixels. A tile that a small batch left part empty has grown."""
    return re.match(r"norm \w+ \w+ batch x=\S+:last", problem)


# Today's block_p and splits for those, by direction and batch.
JOINED = {("backward", 32): (128, 9), ("backward", 20): (128, 6), ("forward", 32): (256, 5), ("forward", 20): (256, 3)}


def as_today(text, solver, values):
    problem = Problem.parse(text)
    if joins_samples(text):
        block_c, _, _, warps, _, *rest = values
        block_p, splits = JOINED[problem.direction, problem.x.shape[0]]
        return solver, [block_c, 1, block_p, warps, splits, *rest]
    has_halo_field = (
        solver.startswith("tma") and len(values) == 4 and (solver, problem.direction) != ("tma", "backward_weights")
    )
    return solver, [*values, False] if has_halo_field else values


def upgraded(problem, *results):
    record = {"arch": "sm_90", "key": "key", "problem": problem, "search_seconds": 1, "results": results}
    return records.decode(json.dumps({"version": 1, "records": [record]}).encode(), "test")[0].results


def old_result(solver, config, **rest):
    return {"solver": solver, "solver_version": 1, "config": config, "outcome": "verified", "time_us": 1} | rest


@pytest.mark.parametrize("install", [fill_cache, import_export])
def test_the_same_kernels_are_picked_and_rejected(install):
    install()
    assert len(store.all_own()) == len(RECORDS)
    for entry in PICKS:
        for expected in entry["picks"]:
            problem = expected["problem"]
            chosen, *others = tridnn.explain(Problem.parse(problem), entry["arch"])
            assert described(chosen) == as_today(problem, *expected["pick"])
            rejected = [each for each in others if "a search rejected" in (each.refusal or "")]
            known = [described(each) for each in rejected if not is_new(problem, each)]
            assert sorted(known) == sorted(as_today(problem, *each) for each in expected["rejected"])


def old_results_not_offered():
    for record in records.decode(EXPORT.read_bytes(), "export"):
        problem = Problem.parse(record.problem)
        offered = [identity(problem, each) for each in heuristic(problem, record.arch)]
        for result in () if joins_samples(record.problem) else record.results:
            if result.outcome != "skipped" and (result.solver, result.solver_version, result.config) not in offered:
                yield record.problem, result.time_us


def test_every_old_result_names_a_config_of_today(monkeypatch):
    """One, which was not its record's quickest, now ranks too low for the shortlist."""
    assert [*old_results_not_offered()] == [("conv backward_weights bf16 x=32x128x28x28 w=128x128x1x1", 51.3)]
    monkeypatch.setattr(cost_model, "MAX_CONFIGS", None)
    assert [*old_results_not_offered()] == []


def test_a_channels_last_batch_norms_tile_keeps_its_size():
    old = [each for each in records.decode(EXPORT.read_bytes(), "export") if joins_samples(each.problem)]
    tiles = [[(each.config["block_n"], each.config["block_p"]) for each in record.results[:2]] for record in old]
    assert tiles == [[(1, 64), (1, 128)], [(1, 128), (1, 128)]]


def test_a_split_last_wave_becomes_stream_k():
    fprop = old_result("tma", "Config(filters=128, pixels=128, split=4, whole=1024)")
    wgrad = old_result("tma", "Config(filters=128, columns=128, split=11, whole=4224)")
    expected = {"block_m": 128, "block_n": 128, "splits": 1, "stream_k": True}
    assert upgraded("conv forward", fprop)[0].config == expected | {"halo": False}
    assert upgraded("conv backward_weights", wgrad)[0].config == expected


def test_both_releases_can_share_a_cache():
    fill_cache()
    before = {path: path.read_bytes() for path in store.folder().glob("*.json")}
    old = next(each for each in store.all_own() if any(result.outcome == "rejected" for result in each.results))
    new = Result("new", 1, {}, "verified", 1.0)
    store.save(records.Record(old.arch, old.key, old.problem, 1.0, (new,)))
    assert store.own(old.arch, old.key).results == (new, *old.results)
    assert {path: path.read_bytes() for path in store.folder().glob("*.json")} == before
    assert (store.clear(), list(store.folder().iterdir())) == (len(RECORDS), [])


def test_a_rename_touches_only_its_own_primitive_and_direction(monkeypatch):
    monkeypatch.setattr(migration, "RENAMED_SOLVERS", {("conv", "*", "a"): "b", ("conv", "forward", "a"): "c"})
    monkeypatch.setattr(migration, "RENAMED_FIELDS", {("conv", "forward", "a"): {"tile.rows": "block_m"}})
    result = old_result("a", "Split(tile=Tile(rows=32), flat=True)")
    found = [upgraded(problem, result)[0] for problem in ("conv forward", "conv backward_data", "pool forward")]
    assert [(each.solver, each.config) for each in found] == [
        ("c", {"block_m": 32, "flat": True}),
        ("b", {"tile.rows": 32, "flat": True}),
        ("a", {"tile.rows": 32, "flat": True}),
    ]


def test_a_rejection_survives_the_merging_of_two_solvers(monkeypatch):
    monkeypatch.setattr(migration, "RENAMED_SOLVERS", {("conv", "*", "a"): "b"})
    results = old_result("b", "C(n=1)"), old_result("a", "C(n=1)", outcome="rejected", time_us=None)
    for ordered in (results, results[::-1]):
        assert [(each.solver, each.outcome) for each in upgraded("conv forward", *ordered)] == [("b", "rejected")]


@pytest.mark.parametrize(
    "text", ["", "print(1)", "C(a=1))", "C(a=b.c)", "C(" + "a=C(" * 9999 + ")", "C(a=1e9)"], ids=len
)
def test_text_that_is_no_config_is_refused(text):
    with pytest.raises(tridnn.TridnnError, match="is not a config"):
        upgraded("conv forward", old_result("a", text))
