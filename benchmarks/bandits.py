"""Thompson sampling under default settings, beside bayesianbandits: regret from a cold start, and a decision's cost.

python benchmarks/bandits.py [regret|speed] [seeds] [horizon]
"""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from bayesianbandits import Agent, Arm, ContextualAgent, NormalInverseGammaRegressor, ThompsonSampling
from timing import table

import streamblr

_EARLY = 2_000
# A run has abandoned the best arm if that gets less than this share of its second half.
_ABANDONED = 0.01
# To keep the study short, decisions come in batches: one for every so many rewards so far.
_ROWS_PER_DECISION = 30


class World(NamedTuple):
    """An arm pays its `payout` with its `chance`, plus normal noise."""

    payouts: list[float]
    chances: list[float]
    noise_sd: float = 0.0

    @property
    def means(self) -> np.ndarray:
        return np.multiply(self.payouts, self.chances)

    @property
    def sd(self) -> float:
        """Of the reward of an arm that is picked at random."""
        return float(np.sqrt(np.mean(self.means * self.payouts) - self.means.mean() ** 2 + self.noise_sd**2))

    def rewards(self, arm: int, seed: int) -> Iterator[float]:
        """Every policy meets the same luck on each arm."""
        random = np.random.default_rng([seed, arm])
        while True:
            paid = self.payouts[arm] * (random.random(256) < self.chances[arm])
            yield from (paid + self.noise_sd * random.normal(size=256)).tolist()


WORLDS = {
    "Gaussian": World([-0.4, -0.2, 0.0, 0.2, 0.5], [1.0] * 5, 1.0),
    "Gaussian, about 10": World([10, 11, 12, 13, 14], [1.0] * 5, 2.0),
    "Prices": World([5, 9, 19, 29, 49], [0.12, 0.10, 0.07, 0.04, 0.02]),
    "Conversions": World([1] * 5, [0.02, 0.045, 0.07, 0.095, 0.12]),
}
# A policy is the function that makes so many draws for each arm, and the one that takes an arm's rewards.
Policy = tuple[Callable[[int], np.ndarray], Callable[[int, np.ndarray], None]]


def ours(arms: int, seed: int, **options: Any) -> Policy:
    model, random = streamblr.Model(**options), np.random.default_rng(seed)
    rows = [{"arm": f"arm {i}"} for i in range(arms)]

    def learn(arm: int, rewards: np.ndarray) -> None:
        for reward in rewards.tolist():
            model.update(rows[arm], reward)

    return lambda count: model.sample(count, random, rows), learn


def theirs(arms: int, seed: int, centre: float = 0.0, scale: float = 1.0) -> Policy:
    """What its Agent does with ThompsonSampling. The default prior suits rewards of about unit size."""
    random = np.random.default_rng(seed)
    learners = [NormalInverseGammaRegressor(random_state=random) for _ in range(arms)]

    def learn(arm: int, rewards: np.ndarray) -> None:
        learners[arm].partial_fit(np.ones((len(rewards), 1)), (rewards - centre) / scale)

    return lambda count: np.column_stack([one.sample(np.ones((1, 1)), count).ravel() for one in learners]), learn


POLICIES: dict[str, Callable[[World, int], Policy]] = {
    "by=": lambda world, seed: ours(len(world.means), seed, formula="reward ~ 1", by="arm"),
    "arm": lambda world, seed: ours(len(world.means), seed, formula="reward ~ arm"),
    "bar": lambda world, seed: ours(len(world.means), seed, formula="reward ~ (1 | arm)"),
    "bayesianbandits": lambda world, seed: theirs(len(world.means), seed),
    "bayesianbandits, scaled": lambda world, seed: theirs(len(world.means), seed, world.means.mean(), world.sd),
}


def play(world: World, policy: Policy, seed: int, horizon: int) -> np.ndarray:
    """The arms that were chosen."""
    (draw, learn), chosen = policy, list[int]()
    rewards = [world.rewards(arm, seed) for arm in range(len(world.means))]
    while len(chosen) < horizon:
        batch = draw(max(1, len(chosen) // _ROWS_PER_DECISION)).argmax(axis=1)
        for arm, count in zip(*np.unique(batch, return_counts=True), strict=True):
            learn(arm, np.fromiter(rewards[arm], float, count))
        chosen += batch.tolist()
    return np.array(chosen[:horizon])


def regret(world: World, policy: str, seeds: range, horizon: int) -> list[str]:
    """The mean regret early and at the end, with standard errors, and the runs that abandoned the best arm."""
    chosen = np.array([play(world, POLICIES[policy](world, seed), seed, horizon) for seed in seeds])
    lost = world.means.max() - world.means[chosen]
    totals = lost[:, :_EARLY].sum(axis=1), lost.sum(axis=1)
    shares = (lost[:, horizon // 2 :] == 0).mean(axis=1)
    figures = [f"{total.mean():.1f} ± {total.std(ddof=1) / np.sqrt(len(total)):.1f}" for total in totals]
    return [*figures, f"{np.sum(shares < _ABANDONED)}", f"{shares.min():.1%}"]


def decision_seconds(arms: int, features: int, warm: int, decisions: int = 30) -> tuple[float, float]:
    """Ours and theirs, on average, for a choice and an update after one row for each of the first `warm` arms."""
    random, names = np.random.default_rng(0), [f"x{j}" for j in range(features)]
    model, keys = streamblr.Model("reward", names, by="arm"), [f"arm {i}" for i in range(arms)]
    pool = [Arm(key, learner=NormalInverseGammaRegressor()) for key in keys]
    agent = ContextualAgent(pool, ThompsonSampling(), 0) if features else Agent(pool, ThompsonSampling(), 0)

    def our_turn(x: np.ndarray, y: float, key: str | None = None) -> None:
        context = dict(zip(names, x.tolist(), strict=True))
        key = key or keys[model.sample(seed=random, at=[context | {"arm": key} for key in keys])[0].argmax()]
        model.update(context | {"arm": key}, y)

    def their_turn(x: np.ndarray, y: float, key: str | None = None) -> None:
        context = [np.append(1.0, x)[None]] if features else []
        agent.select_for_update(key) if key else agent.pull(*context)
        agent.update(*context, np.array([y]))

    seconds = []
    for turn in our_turn, their_turn:
        for key in [*keys[:warm], None]:
            turn(random.normal(size=features), random.normal(), key)
        start = time.thread_time()
        for _ in range(decisions):
            turn(random.normal(size=features), random.normal())
        seconds.append((time.thread_time() - start) / decisions)
    return seconds[0], seconds[1]


def main(study: str = "", seeds: str = "20", horizon: str = "20000") -> None:
    if study != "regret":
        laps = {(features, warm): decision_seconds(2_000, features, warm) for features in (0, 3) for warm in (2_000, 0)}
        table(
            ["Features", "Arms with a row", "streamblr, ms", "bayesianbandits, ms", "Ratio"],
            ([*map(str, case), f"{1e3 * a:.1f}", f"{1e3 * b:.1f}", f"{b / a:.1f}"] for case, (a, b) in laps.items()),
        )
    if study != "speed":
        table(
            ["Arms", "Policy", f"Regret at {_EARLY:,}", f"At {int(horizon):,}", "Abandoned", "Best arm's least share"],
            (
                [name, policy, *regret(world, policy, range(int(seeds)), int(horizon))]
                for name, world in WORLDS.items()
                for policy in POLICIES
            ),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
