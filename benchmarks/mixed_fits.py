"""One contender's REML fit of one mixed model, from Parquet to its estimates, printed as JSON.

mixed_models.py runs this in a fresh process, perhaps in a peer's own environment, so each contender imports only what
it needs. mixed_fits.R does the same for lme4.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def _estimates(mean, se, noise_sd, spreads) -> dict[str, list[float]]:
    """`spreads` holds the SDs and the correlation matrix of each key, in the formula's order."""
    return {
        "mean": [float(value) for value in mean],
        "se": [float(value) for value in se],
        "noise": [float(noise_sd)],
        "sd": [float(value) for sd, _ in spreads for value in sd],
        "correlation": [float(value) for _, correlation in spreads for value in np.ravel(correlation)],
    }


def _sd_and_correlation(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sd = np.sqrt(np.diag(covariance))
    return sd, covariance / np.outer(sd, sd)


def _complete_rows(job: dict):
    """Text keys stay in Parquet's dictionaries, so that no peer pays for millions of Python strings."""
    import pyarrow.parquet as pq

    columns = [job["target"], *job["features"], *job["keys"]]
    table = pq.read_table(job["paths"], columns=columns, read_dictionary=job["keys"])
    return table.drop_null() if any(column.null_count for column in table.columns) else table


def streamblr(job: dict):
    import streamblr

    with tempfile.TemporaryDirectory(dir=job["cache"]) as folder:
        model = streamblr.fit(job["paths"], formula=job["formula"], by=job["by"], checkpoint=Path(folder, "m.blr"))
        if job["by"]:
            return None
        chosen = slice(1 + len(job["features"]))  # the formula starts with them
        components = [model.components[key] for key in job["keys"]]
        spreads = [(component.sd, component.correlation) for component in components]
        return _estimates(model.mean[chosen], model.se[chosen], model.noise_sd, spreads)


def mixedlm_rs(job: dict):
    """Its array interface, which skips the formula and the data frame."""
    from mixedlm_rs import MixedLM

    table = _complete_rows(job)
    key = table[job["keys"][0]].combine_chunks()
    groups = getattr(key, "indices", key).to_numpy()
    X = np.array([np.ones(len(table)), *(table[name].to_numpy() for name in job["features"])]).T
    varying = X[:, : 1 + job["slopes"]] if job["slopes"] else None
    fit = MixedLM(table[job["target"]].to_numpy(), X, groups, exog_re=varying).fit(reml=True)
    return _estimates(fit.fe_params, fit.bse_fe, np.sqrt(fit.scale), [_sd_and_correlation(fit.cov_re)])


def mixedlm(job: dict):
    """Plain L-BFGS-B stops sooner than its default optimizer, at three or four digits."""
    from mixedlm import lmer, lmerControl

    control = lmerControl(optimizer="L-BFGS-B", use_analytic_gradient=True, calc_derivs=False)
    fit = lmer(job["formula"], _complete_rows(job).to_pandas(), REML=True, control=control)
    groups = fit.VarCorr().groups
    spreads = [_sd_and_correlation(groups[key].cov) for key in job["keys"]]
    return _estimates(fit.fixef().values(), np.sqrt(np.diag(fit.vcov())), fit.sigma, spreads)


def main() -> None:
    job = json.loads(sys.argv[1])
    contender = {"streamblr": streamblr, "mixedlm-rs": mixedlm_rs, "mixedlm": mixedlm}[job["contender"]]
    laps = []
    for _ in range(job["laps"]):
        start = time.perf_counter()
        estimates = contender(job)
        laps.append(time.perf_counter() - start)
        # Our first lap may have been long only because it filled Numba's cache.
        if laps[-1] > job["long_seconds"] and (contender is not streamblr or len(laps) > 1):
            break
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps({"laps": laps, "peak_kib": peak, "estimates": estimates}))


if __name__ == "__main__":
    main()
