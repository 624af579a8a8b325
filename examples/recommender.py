"""Trains a two-tower recommender with Keras's fit. One line, graphfix.optimize(model), makes its Adam sparse."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
from arguments import positive
from ratings import Ratings, generate_ratings, read_ratings
from text_files import InputError

import graphfix

WIDTH = 32
BATCH_SIZE = 1024
TIMED_STEPS = 30


def two_towers(ratings: Ratings) -> keras.Model:
    """Predicts a rating as the dot product of a user's vector and an item's."""
    keras.utils.set_random_seed(0)
    ids, towers = [], []
    for name, count in [("user", len(ratings.user_names)), ("item", len(ratings.item_names))]:
        ids.append(keras.Input((), dtype="int64", name=name))
        rows = keras.layers.Embedding(count, WIDTH, name=f"{name}_table")(ids[-1])
        towers.append(keras.layers.Dense(WIDTH, name=f"{name}_tower")(rows))
    rescale = keras.layers.Rescaling(float(ratings.scores.std()), float(ratings.scores.mean()))
    model = keras.Model(ids, rescale(keras.layers.Dot(axes=1)(towers)))
    model.compile(keras.optimizers.Adam(0.005, clipnorm=1.0), "mse", metrics=[keras.metrics.RootMeanSquaredError()])
    return model


class Stopwatch(keras.callbacks.Callback):
    def on_train_begin(self, logs: Any = None) -> None:
        self.marks = [time.perf_counter()]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.marks.append(time.perf_counter())

    def median_step(self) -> float:
        return float(np.median(np.diff(self.marks)))


def examples(ratings: Ratings, chosen: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    return [ratings.users[chosen], ratings.items[chosen]], ratings.scores[chosen]


def recommend(model: keras.Model, ratings: Ratings) -> None:
    user = int(np.bincount(ratings.users).argmax())
    unrated = np.setdiff1d(ratings.items, ratings.items[ratings.users == user])
    if unrated.size:
        scores = model.predict([np.full_like(unrated, user), unrated], batch_size=8192, verbose=0).ravel()
        print(f"\nThe items with the highest predictions for user {ratings.user_names[user]}, who rated most:")
        for place in np.argsort(-scores)[:5]:
            print(f"  {scores[place]:.1f}  {ratings.item_names[unrated[place]]}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, metavar="FILE", help="a table of user, item, rating (default: made up)")
    parser.add_argument("--columns", nargs=3, metavar=("USER", "ITEM", "RATING"), help="headings, or numbers from 1")
    parser.add_argument("--epochs", type=positive, default=2, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.columns and not args.ratings:
        parser.error("--columns needs --ratings")
    try:
        ratings = read_ratings(args.ratings, args.columns) if args.ratings else generate_ratings(10**6, 10**5, 10**6)
    except InputError as error:
        sys.exit(f"error: {error}")
    print(f"{len(ratings.scores):,} ratings, {len(ratings.user_names):,} users, {len(ratings.item_names):,} items.")
    if ratings.skipped:
        print(
            f"Lines skipped for lack of a user, item or rating: {len(ratings.skipped)}, from line {ratings.skipped[0]}."
        )
    order = np.random.default_rng(0).permutation(len(ratings.scores))
    held_out, training = np.split(order, [max(1, len(order) // 20)])

    model = two_towers(ratings)
    graphfix.optimize(model)
    fixed = Stopwatch()
    model.fit(*examples(ratings, training), BATCH_SIZE, args.epochs, 1 if sys.stdout.isatty() else 2, [fixed])
    print(f"\n{graphfix.report(model)}\n")

    _, error_of_model = model.evaluate(*examples(ratings, held_out), batch_size=8192, verbose=0)
    error_of_mean = np.sqrt(np.mean((ratings.scores[held_out] - ratings.scores[training].mean()) ** 2))
    print(f"RMSE on held-out ratings: {error_of_model:.3f}. Always guessing the mean gives {error_of_mean:.3f}.")

    plain, sample = Stopwatch(), np.resize(training, TIMED_STEPS * min(BATCH_SIZE, len(training)))
    two_towers(ratings).fit(*examples(ratings, sample), min(BATCH_SIZE, len(training)), verbose=0, callbacks=[plain])
    print(f"Median step: {fixed.median_step() * 1e3:.1f} ms with graphfix, {plain.median_step() * 1e3:.1f} ms without.")
    recommend(model, ratings)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for a terminal without Unicode
    main()
