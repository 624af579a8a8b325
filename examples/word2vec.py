"""Trains skip-gram word vectors under graphfix, and compares the step with tf.function and with dense training."""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
import tensorflow as tf
from arguments import positive
from corpus import NOISE_WORDS, Batch, Corpus, standard_library
from text_files import InputError, read_text
from tqdm import tqdm

import graphfix

WIDTH = 96
BATCH_SIZE = 1024
NOISE_WEIGHT = 5 / NOISE_WORDS  # as if each pair had five noise words of its own
PROBES = ["red", "monday", "january", "seconds", "width", "sin", "socket", "thread"]


class SkipGram:
    """Every instance starts from the same weights. `decorate` is graphfix.optimize or tf.function."""

    def __init__(self, corpus: Corpus, optimizer: str, decorate: Callable[..., Any], dense: bool = False) -> None:
        shape = [len(corpus.words), WIDTH]
        self.vectors = tf.Variable(tf.random.stateless_uniform(shape, [0, 1], -0.05, 0.05), name="vectors")
        self.contexts = tf.Variable(tf.random.stateless_uniform(shape, [0, 2], -0.05, 0.05), name="contexts")
        self.weights = [self.vectors, self.contexts]
        if optimizer == "adam":
            self.optimizer, self.loss = keras.optimizers.Adam(0.005, clipnorm=1.0), self.negative_sampling_loss
        else:
            self.optimizer, self.loss = keras.optimizers.RMSprop(0.01, rho=0.999, clipnorm=1.0), self.nce_loss
            self.biases = tf.Variable(tf.math.log(tf.constant(corpus.noise_odds, tf.float32)), name="biases")
            self.expected_noise = tf.constant(NOISE_WORDS * corpus.noise_odds, tf.float32)
            self.weights.append(self.biases)
        self.optimizer.build(self.weights)

        @decorate
        def step(batch: Batch) -> tf.Tensor:
            with tf.GradientTape() as tape:
                loss = self.loss(batch)
            gradients = tape.gradient(loss, self.weights)
            if dense:
                gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
            self.optimizer.apply_gradients(zip(gradients, self.weights))
            return loss

        self.step = step

    def negative_sampling_loss(self, batch: Batch) -> tf.Tensor:
        centres = tf.nn.embedding_lookup(self.vectors, batch.centres)
        near = tf.reduce_sum(centres * tf.nn.embedding_lookup(self.contexts, batch.contexts), axis=1)
        far = tf.matmul(centres, tf.nn.embedding_lookup(self.contexts, batch.noise), transpose_b=True)
        return tf.reduce_mean(tf.nn.softplus(-near) + NOISE_WEIGHT * tf.reduce_sum(tf.nn.softplus(far), axis=1))

    def nce_loss(self, batch: Batch) -> tf.Tensor:
        """The noise words come with the batch, so that the runs under comparison see the same ones."""
        centres, labels = tf.nn.embedding_lookup(self.vectors, batch.centres), batch.contexts[:, None]
        noise = batch.noise, tf.gather(self.expected_noise, labels), tf.gather(self.expected_noise, batch.noise)
        words = self.biases.shape[0]
        losses = tf.nn.nce_loss(self.contexts, self.biases, labels, centres, NOISE_WORDS, words, sampled_values=noise)
        return tf.reduce_mean(losses)

    def snapshot(self) -> np.ndarray:
        return np.concatenate([weight.numpy().ravel() for weight in self.weights])


def train(model: SkipGram, corpus: Corpus, steps: int, seconds: float) -> None:
    began, losses = time.perf_counter(), []
    batches = itertools.islice(corpus.batches(BATCH_SIZE), steps)
    with tqdm(batches, "training", steps, unit="step", mininterval=0.1 if sys.stderr.isatty() else 10) as bar:
        for batch in bar:
            losses.append(float(model.step(batch)))
            bar.set_postfix_str(f"loss {np.mean(losses[-100:]):.3f}", refresh=False)
            if time.perf_counter() - began > seconds:
                break
    model.snapshot()  # reading the weights brings their idle rows up to date, which counts towards the time
    taken, tenth = time.perf_counter() - began, 1 + len(losses) // 10
    print(f"Trained for {len(losses):,} steps in {taken:.0f} s" + (", the time limit." if len(losses) < steps else "."))
    print(f"The loss went from {np.mean(losses[:tenth]):.3f} to {np.mean(losses[-tenth:]):.3f}.")


def compare(corpus: Corpus, optimizer: str, steps: int, limit: float) -> None:
    """Three fresh models take turns at the same batches, so that a busy machine slows them alike."""
    models = {
        "graphfix.optimize": SkipGram(corpus, optimizer, graphfix.optimize),
        "tf.function": SkipGram(corpus, optimizer, tf.function),
        "dense reference": SkipGram(corpus, optimizer, tf.function, dense=True),
    }
    start, stream = models["dense reference"].snapshot(), corpus.batches(BATCH_SIZE)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for done in tqdm(range(0, steps, 10), "comparing", leave=False, disable=None):
        batches = list(itertools.islice(stream, min(10, steps - done)))
        for name, batch in itertools.product(models, batches):
            began = time.perf_counter()
            float(models[name].step(batch))
            seconds[name].append(time.perf_counter() - began)
        if sum(sum(taken[1:]) for taken in seconds.values()) > limit:  # the first step traces
            break

    reference, median = models["dense reference"].snapshot(), {name: np.median(seconds[name]) for name in models}
    print(f"\n{len(seconds['tf.function'])} steps from the same start, on the same batches:\n")
    print(f"  {'':<20}{'median step':>12}   farthest weight from the reference")
    for name, model in models.items():
        print(f"  {name:<20}{median[name] * 1e3:>9.1f} ms   {np.abs(model.snapshot() - reference).max():.2g}")
    print(
        f"\ngraphfix runs at {median['tf.function'] / median['graphfix.optimize']:.1f} times the speed of tf.function."
    )
    print("The reference is the same optimizer, given tf.convert_to_tensor(gradient).")
    print(f"It moved weights by up to {np.abs(reference - start).max():.2g}.")


def show_neighbours(vectors: np.ndarray, corpus: Corpus, words: list[str]) -> None:
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    trained = max(20, np.count_nonzero(corpus.counts >= 20))  # the vector of a rare word is mostly chance
    print("\nNearest neighbours:\n")
    for word in words:
        if word not in corpus.index:
            print(f"  {word:<12} is not in the corpus")
            continue
        nearest = [corpus.words[i] for i in np.argsort(-unit[:trained] @ unit[corpus.index[word]])[:7]]
        print(f"  {word:<12} {', '.join([other for other in nearest if other != word][:6])}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--corpus", type=Path, metavar="FILE", help="a text, in place of Python's standard library")
    parser.add_argument("--optimizer", choices=["adam", "rmsprop"], default="adam", help="rmsprop uses tf.nn.nce_loss")
    parser.add_argument("--steps", type=positive, default=6000, help="steps of training")
    parser.add_argument("--seconds", type=positive, default=45, help="limit on training; comparing gets half as long")
    parser.add_argument("--compare-steps", type=positive, default=100, help="steps of the comparison")
    parser.add_argument("--words", nargs="+", type=str.lower, help="whose neighbours to show")
    args = parser.parse_args(argv)
    try:
        corpus = Corpus(read_text(args.corpus) if args.corpus else standard_library())
    except InputError as error:
        sys.exit(f"error: {error}")
    source = args.corpus or "Python's standard library"
    print(f"{source}: {len(corpus.ids):,} tokens, {len(corpus.words):,} distinct words.", flush=True)

    model = SkipGram(corpus, args.optimizer, graphfix.optimize)
    train(model, corpus, args.steps, args.seconds)
    print(f"\n{graphfix.report(model.step)}", flush=True)
    compare(corpus, args.optimizer, args.compare_steps, args.seconds / 2)
    fairly_common = corpus.words[min(100, len(corpus.words) // 10) :][:80:10]
    show_neighbours(model.vectors.numpy(), corpus, args.words or (fairly_common if args.corpus else PROBES))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for a terminal without Unicode
    main()
