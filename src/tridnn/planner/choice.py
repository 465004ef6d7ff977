"""Every way to compute a problem, in order of choice, with a refusal beside each that may not run."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from tridnn.core import registry
from tridnn.core.errors import InvalidArgumentError, LaunchGeometryError, NoSolverError
from tridnn.core.limits import validate_launch
from tridnn.core.options import Options, current_options
from tridnn.core.problem import Candidate, Problem, Solver, check_is_problem
from tridnn.core.schedule import Schedule
from tridnn.core.target import Target
from tridnn.core.unfused import PartsConfig, Unfused
from tridnn.planner.ranking import by_record
from tridnn.runtime.devices import require_triton, resolve_target
from tridnn.tuning import store
from tridnn.tuning.migration import RENAMED_SOLVERS


def explain(problem: Problem, target: Target | str | None = None) -> list[Candidate]:
    """The candidates under the current options, in order of choice, the refused ones last.

    `target` is a name such as "sm_90" or "gfx942", and by default the current GPU. Nothing is allocated or compiled.
    """
    check_is_problem(problem)
    found = _in_order_of_choice(problem, resolve_target(target), current_options())
    return sorted(found, key=lambda candidate: candidate.refusal is not None)


def choose(problem: Problem, target: Target, options: Options) -> Candidate:
    refusals: dict[str, str] = {}
    for candidate in _in_order_of_choice(problem, target, options):
        if candidate.refusal is None:
            return candidate
        refusals.setdefault(candidate.solver, candidate.refusal)
    listed = "".join(f"\n  {solver}: {refusal}" for solver, refusal in refusals.items())
    raise NoSolverError(f"no solver may run `{problem}` on {target.arch}:{listed}")


def _in_order_of_choice(problem: Problem, target: Target, options: Options) -> Iterable[Candidate]:
    found = candidates(problem, target, options)
    record = store.own_or_shipped(target.arch, problem.record_key) if options.records else None
    return by_record(problem, found, record) if record else found


def candidates(problem: Problem, target: Target, options: Options) -> Iterator[Candidate]:
    """In the heuristic's order. Schedules are made as they are reached, since most callers stop at the first."""
    require_triton()
    solvers = registry.solvers(problem)
    forced = _forced(options.solver, solvers)
    free = [solver for solver in solvers if forced in (None, solver)]
    if problem.parts and not forced and (options.solver or options.batch_invariant):  # the parts see to those
        free = [solver for solver in free if isinstance(solver, Unfused)]
    order_setter = _order_setter(problem, target, free, options.batch_invariant) if options.deterministic else None
    for solver in registry.ranked(problem, solvers, target):
        if solver not in free:
            asked = f"the solver option asks for {options.solver}"
            yield Candidate(solver.name, refusal=asked if options.solver else "its sums follow the batch")
        elif refusal := solver.refusal(problem, target):
            yield Candidate(solver.name, refusal=refusal)
        else:
            configs = _configs(solver, problem, target, options)
            if order_setter and order_setter.solver == solver.name and order_setter.config not in configs:
                configs.append(order_setter.config)
            for config in configs:
                schedule = solver.schedule(problem, target, config)
                yield Candidate(solver.name, config, schedule, _refusal(schedule, target, options, order_setter))


def _configs(solver: Solver, problem: Problem, target: Target, options: Options) -> list[Hashable]:
    if not isinstance(solver, Unfused):
        return _own_configs(solver, problem, target, options.batch_invariant)
    chosen = [choose(part, target, options) for part, _ in problem.parts]
    return [PartsConfig(tuple((candidate.solver, candidate.config) for candidate in chosen))]


def _own_configs(solver: Solver, problem: Problem, target: Target, any_batch: bool) -> list[Hashable]:
    """A solver defines `batch_invariant_configs` if the order that suits one batch can be slow for another."""
    listing = getattr(solver, "batch_invariant_configs", solver.configs) if any_batch else solver.configs
    return list(listing(problem, target))


def _forced(name: str | None, solvers: Sequence[Solver]) -> Solver | None:
    """The solver of that name among these. A name that only other kinds of problem have forces nothing."""
    own = next((solver for solver in solvers if solver.name == name), None)
    if name is not None and own is None:
        lists = [each for kind in Problem.kinds().values() for each in registry.solvers_by_direction(kind).values()]
        known = {solver.name for solvers in lists for solver in solvers}
        if name not in known:
            raise InvalidArgumentError(_unknown_solver(name, known))
    return own


def _unknown_solver(name: str, known: Collection[str]) -> str:
    if successors := sorted({new for (_, _, old), new in RENAMED_SOLVERS.items() if old == name}):
        return f"the solver {name!r} is now called {' or '.join(map(repr, successors))}"
    return f"there is no solver {name!r}: they are {', '.join(sorted(known))}"


def _order_setter(problem: Problem, target: Target, solvers: Sequence[Solver], any_batch: bool) -> Candidate | None:
    """The candidate that sets the summation order of deterministic mode.

    It is the heuristic's choice with everything taken out that must not decide the bits: alignment, the number of
    multiprocessors, records and the workspace limit. Its config must therefore run on any device of the architecture.
    """
    canonical, nominal = problem.canonical(any_batch), target.nominal()
    for solver in registry.ranked(canonical, solvers, nominal):
        if not isinstance(solver, Unfused) and solver.refusal(canonical, nominal) is None:
            for config in _own_configs(solver, canonical, nominal, any_batch):
                schedule = solver.schedule(canonical, nominal, config)
                if schedule.deterministic:
                    return Candidate(solver.name, config, schedule)
    return None


def _refusal(schedule: Schedule, target: Target, options: Options, order_setter: Candidate | None) -> str | None:
    """Why the options or the target's launch limits rule out this schedule, or None."""
    if options.deterministic and not schedule.deterministic:
        return f"not deterministic: {schedule.atomic_addends} addends meet in atomic additions, in no fixed order"
    if order_setter and order_setter.schedule and schedule.order != order_setter.schedule.order:
        return f"deterministic mode keeps to the summation order of {order_setter}, and this one differs"
    if options.workspace_limit is not None and schedule.workspace_bytes > options.workspace_limit:
        return f"it needs {schedule.workspace_bytes} bytes of workspace, and the limit is {options.workspace_limit}"
    try:
        for launch in schedule.launches:
            validate_launch(launch, target)
    except LaunchGeometryError as error:
        return str(error)
    return None
