"""Fits the planner's cost model to the output of bench.sweep. Needs SciPy, and no GPU.

python -m bench.fit sweep*.json --write
"""

import argparse
import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize

from dqgemm.gemm.cuda.cost import CONSTANTS, CONSTANTS_FILE, microseconds
from dqgemm.gemm.cuda.problem import Gemm
from dqgemm.gemm.cuda.tile import GemmPlan, Tile
from dqgemm.quant import empty_packed
from dqgemm.runtime import Device

BLUR = 0.015  # a plan that is predicted to be slower by this share is chosen e times less often
NEAR = 1.2
WORST_CASES, ACCURACY = 40, 0.2  # weights in the loss
INERTIA = 1.5e-4  # what the sweeps leave open stays where it was
ITERATIONS = 30
FAMILIES = {family.family: family for family in Tile.__subclasses__()}

Constants = dict[str, dict[str, float]]


class Case(NamedTuple):
    gemm: Gemm
    device: Device
    times: dict[GemmPlan, float]
    block: str  # the layers of one model at one token count in one sweep have the same


def read(path: Path) -> list[Case]:
    sweep = json.loads(path.read_text())
    weight_type, bits, group, asymmetric, name = sweep["format"].values()
    cases, dtype = [], getattr(torch, name)
    for case in sweep["cases"]:
        format = empty_packed(
            case["n"], case["k"], bits, group, not asymmetric, dtype, "meta", weight_type=weight_type
        ).format
        times = {
            GemmPlan(FAMILIES[family](*tile), splits, stages): time
            for family, *tile, splits, stages, time in case["plans"]
        }
        block = f"{path} {case['model']} {case['tokens']}"
        cases.append(
            Case(
                Gemm(
                    format, dtype, case["tokens"], rounded_to=case["rounded_to"] and getattr(torch, case["rounded_to"])
                ),
                Device(*sweep["device"]),
                times,
                block,
            )
        )
    return cases


def contenders(case: Case) -> Case:
    """Only the plans that are nearly the fastest, or are predicted to be."""
    predicted = {plan: microseconds(case.gemm, plan, case.device) for plan in case.times}
    near = {plan for times in (case.times, predicted) for plan in times if times[plan] < NEAR * min(times.values())}
    return case._replace(times={plan: time for plan, time in case.times.items() if plan in near})


def fit(cases: list[Case], start: Constants) -> Constants:
    """Minimizes the time that is lost by choosing plans, and less so the error of the predictions.

    The choice is made soft, so that it has a gradient. Logarithms keep errors relative and constants positive.
    """
    cases = [contenders(case) for case in cases]
    used = {plan.tile.family for case in cases for plan in case.times}
    names = [(family, name) for family in start if family in used for name in start[family]]
    first = np.log([start[family][name] for family, name in names])
    samples = [(gemm, device, plan) for gemm, device, times, _ in cases for plan in times]
    measured = np.log([time for case in cases for time in case.times.values()])
    case_of = np.repeat(range(len(cases)), [len(case.times) for case in cases])
    block_of = np.unique([case.block for case in cases], return_inverse=True)[1]
    best = np.array([min(case.times.values()) for case in cases])
    lost = np.exp(measured) - best[case_of]

    def constants_of(logs: np.ndarray) -> Constants:
        values = dict(zip(names, np.exp(logs).tolist(), strict=True))
        return {
            family: {name: values.get((family, name), old) for name, old in start[family].items()} for family in start
        }

    @functools.lru_cache(maxsize=2 * len(start))  # a finite difference moves one family's constants at a time
    def predictions(family: str, *values: float) -> np.ndarray:
        own = dict(zip(start[family], values, strict=True))
        return np.array([microseconds(g, p, d, own) if p.tile.family == family else 0 for g, d, p in samples])

    def loss(logs: np.ndarray) -> float:
        predicted = np.log(sum(predictions(family, *own.values()) for family, own in constants_of(logs).items()))
        odds = np.exp((np.bincount(case_of, predicted) / np.bincount(case_of))[case_of] / BLUR - predicted / BLUR)
        expected = np.bincount(case_of, odds * lost) / np.bincount(case_of, odds)
        regrets = np.bincount(block_of, expected) / np.bincount(block_of, best)
        error, drift = np.mean((predicted - measured) ** 2), np.sum((logs - first) ** 2)
        return 100 * (np.mean(regrets + WORST_CASES * regrets**2) + ACCURACY * error + INERTIA * drift)

    fitted = constants_of(minimize(loss, first, method="L-BFGS-B", options={"maxiter": ITERATIONS}).x)
    return {family: {name: float(f"{value:.3g}") for name, value in fitted[family].items()} for family in fitted}


def regret(case: Case, constants: Constants) -> float:
    gemm, device, times, _ = case
    chosen = min(times, key=lambda plan: microseconds(gemm, plan, device, constants[plan.tile.family]))
    return times[chosen] / min(times.values()) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the planner's constants")
    args = parser.parse_args()
    cases = [case for path in args.sweeps for case in read(path)]
    fitted = fit(cases, CONSTANTS)
    for label, constants in (("present", CONSTANTS), ("fitted", fitted)):
        regrets = [regret(case, constants) for case in cases]
        print(f"{label}: the chosen plan is {np.mean(regrets):.1%} slower than the best, at worst {max(regrets):.1%}")
    if args.write:
        CONSTANTS_FILE.write_text(json.dumps(fitted, indent=2) + "\n")


if __name__ == "__main__":
    main()
