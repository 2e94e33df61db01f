"""Which variants run which cases: each until it has had a quiet trial, and after that only the winners."""

from collections.abc import Sequence

from benchmarks.cases import Case
from benchmarks.history import History
from benchmarks.variants import VARIANTS, Variant

NEAR_TIE = 1.1
QUICK_RUN_SECONDS = 2.0
SEARCH_MARGIN = 2.0  # a repeated search leaves out what lost by more


def _front_runners(case: Case, ranked: list[Variant], history: History) -> list[Variant]:
    """The fastest, and the second if it is close enough to win next time and quick enough to try."""
    if len(ranked) > 1:
        close = history.cost(case, ranked[1]) < NEAR_TIE * history.cost(case, ranked[0])
        if close and history.measurements[case.name][ranked[1].name].run_seconds < QUICK_RUN_SECONDS:
            return ranked[:2]
    return ranked[:1]


def _needs_trial(case: Case, variant: Variant, history: History, search: bool) -> bool:
    measurement, rival_seconds = history.get(case, variant), history.rival_seconds(case, variant)
    if measurement is None or not measurement.settled:
        return True
    return search and (rival_seconds is None or measurement.run_seconds < SEARCH_MARGIN * rival_seconds)


def _entrants(
    case: Case, engines: Sequence[str], precisions: Sequence[str], history: History, search: bool
) -> list[Variant]:
    rows = [precision for precision in case.precisions if precision in precisions]
    if not rows:
        return []
    able = [variant for variant in VARIANTS.values() if variant.engine in engines and case.name in variant.cases]
    chosen = [variant for variant in able if variant.engine == "fourfold" and variant.weights in rows]
    baselines = [variant for variant in able if variant.engine == "transformers"]
    peers = [v for v in able if v.engine != "fourfold" and any(v.competes_at(precision) for precision in rows)]
    chosen += [variant for variant in baselines + peers if _needs_trial(case, variant, history, search)]
    chosen += history.ranked(case, baselines)[:1]
    for precision in rows:
        ranked = history.ranked(case, (variant for variant in peers if variant.competes_at(precision)))
        chosen += _front_runners(case, ranked, history) if precision == "int8" else ranked[:1]
    return chosen


def make_plan(
    cases: Sequence[Case], engines: Sequence[str], precisions: Sequence[str], history: History, search: bool
) -> dict[Variant, list[Case]]:
    entrants = {case: _entrants(case, engines, precisions, history, search) for case in cases}
    plan = {variant: [case for case in cases if variant in entrants[case]] for variant in VARIANTS.values()}
    return {variant: its_cases for variant, its_cases in plan.items() if its_cases}
