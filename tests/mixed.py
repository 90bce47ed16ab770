"""Rows with keys, and the dense batch formula that a keyed model must equal."""

import numpy as np
import pandas as pd

import streamblr


def visits(rows=600, users=40, seed=0):
    random = np.random.default_rng(seed)
    user, shop = (random.zipf(1.3, rows) * 7919) % users, random.integers(0, 7, rows)
    frame = pd.DataFrame({"user": user, "shop": np.char.add("s", shop.astype(str)), "day": random.integers(0, 4, rows)})
    frame["x"], frame["z"] = random.normal(3, 1, rows), random.normal(size=rows) + 0.3 * shop
    frame["w"], frame["t"] = random.uniform(0.3, 3, rows), np.arange(rows) * 60.0 + random.uniform(0, 300, rows)
    by_user, by_shop = random.normal(size=(2, users)), random.normal(size=(2, 7))
    frame["y"] = 5 + (1 + 0.5 * by_user[1, user]) * frame.x + by_user[0, user] + 2 * by_shop[0, shop]
    frame["y"] += 0.6 * by_shop[1, shop] * frame.z + 0.5 * frame.day + random.normal(size=rows)
    frame["v"] = frame.z + 2 * by_user[1, user] + random.normal(size=rows)
    return frame


def crowd(rows=9_000, users=2_500, seed=0):
    """With enough users for a plain category to take the keyed form."""
    frame = visits(rows, users, seed)
    user = np.random.default_rng(seed + 1).integers(0, users, rows)
    return frame.assign(user=np.char.add("u", user.astype(str)), y=frame.y + np.sin(user))


def fit(frame, formula, **options):
    model = streamblr.Model(formula=formula, **options)
    model.update_table(frame)
    return model


def columns(frame, names):
    def column(name):
        values = np.ones(len(frame))
        for factor, _, level in (part.partition("=") for part in name.split(":") if name != "intercept"):
            values = values * (texts[factor] == level if level else frame[factor].to_numpy())
        return values

    texts = {name: frame[name].astype(str).to_numpy() for name in frame}
    return np.column_stack([column(name) for name in names])


def prior_covariance(model, names, target=None):
    """Of the pooled coefficients among `names`, from what the model reports. The others' entries are zero."""
    covariance, places = np.zeros((len(names), len(names))), {}
    for i, name in enumerate(names):
        parts = [part.partition("=") for part in name.split(":")]
        key, effect = (":".join(part[0] for part in parts if bool(part[1]) == has) for has in (True, False))
        if key in model.components and (effect or "intercept") in model.components[key].names:
            level = tuple(part[2] for part in parts if part[1])
            places.setdefault((key, level), {})[model.components[key].names.index(effect or "intercept")] = i
    components = model.components
    for (key, _), own in places.items():
        sd, correlation = components[key].sd, components[key].correlation
        sd, correlation = (sd, correlation) if target is None else (sd[:, target], correlation[target])
        covariance[np.ix_(list(own.values()), list(own.values()))] = (np.outer(sd, sd) * correlation)[
            np.ix_(list(own), list(own))
        ]
    return covariance


def batch(model, frame, names=None, weights=None, y="y", target=None):
    """The mean and covariance under flat numeric coefficients, in a form that allows variances of zero."""
    names = names or model.names
    noise_sd = model.noise_sd if target is None else model.noise_sd[target]
    sizes, axes = np.linalg.eigh(prior := prior_covariance(model, names, target))
    flat = np.array(["=" not in name for name in names])
    root = np.hstack(
        [(axes * np.sqrt(np.maximum(sizes, 0))) * (prior.diagonal() > 0)[:, None], np.eye(len(names))[:, flat]]
    )
    scale = (1.0 if weights is None else np.sqrt(np.asarray(weights))) / noise_sd * np.ones(len(frame))
    X = columns(frame, names) @ root * scale[:, None]
    inverse = np.linalg.inv(X.T @ X + np.diag(np.arange(root.shape[1]) < len(names)))
    return root @ inverse @ X.T @ (frame[y].to_numpy() * scale), root @ inverse @ root.T


def assert_close(found, expected, tolerance=1e-8):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


def assert_alike(a, b, tolerance=1e-8):
    assert (a.names, a.n_rows) == (b.names, b.n_rows)
    for name in "mean", "se", "noise_sd":
        assert_close(getattr(a, name), getattr(b, name), tolerance)
