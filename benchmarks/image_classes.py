"""The default FNPClassifier on MNIST and Fashion-MNIST: accuracy, calibration and novelty.

python benchmarks/image_classes.py DATA_FOLDER FASHION_FOLDER [--cases mnist fashion left_out]
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np
import torch
from common import lost_by_shuffle, record
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.neighbors import NearestNeighbors

import pyroflow as pf

CASES = "mnist", "fashion", "left_out"
KEPT_CLASSES = 7


def load(folder, fashion_folder):
    def idx(name, header):
        with gzip.open(fashion_folder / f"{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    mnist = np.load(folder / "mnist.npz")
    sets = {
        "mnist": [(mnist[f"x_{part}"], mnist[f"y_{part}"]) for part in ("train", "test")],
        "fashion": [
            (idx(f"{part}-images-idx3", 16), idx(f"{part}-labels-idx1", 8))
            for part in ("train", "t10k")
        ],
    }
    return {name: [(x.reshape(-1, 1, 28, 28), y) for x, y in parts] for name, parts in sets.items()}


def calibration_error(probabilities, y):
    """The mean gap between confidence and accuracy, over 15 equal ranges of confidence."""
    confidence = probabilities.max(1)
    gaps = confidence - (probabilities.argmax(1) == y)
    return np.abs(np.bincount(np.minimum(confidence * 15, 14).astype(int), gaps)).sum() / len(y)


def fit(x, y):
    start = time.process_time()
    return pf.FNPClassifier(random_state=0).fit(x, y), time.process_time() - start


def classify(train, test, strange):
    model, seconds = fit(*train)
    probabilities = model.predict_proba(test[0])
    usual, other = model.novelty(test[0]), model.novelty(strange)
    is_strange = np.arange(len(usual) + len(other)) >= len(usual)
    return {
        "accuracy": np.mean(probabilities.argmax(1) == test[1]),
        "nll": log_loss(test[1], probabilities),
        "calibration_error": calibration_error(probabilities, test[1]),
        "novelty_auroc": roc_auc_score(is_strange, np.concatenate([usual, other])),
        "false_alarms": np.mean(usual > model.novelty_threshold(0.05)),
        "strange_confidence": model.predict_proba(strange[:2000]).max(1).mean(),
        "lost_by_shuffle": lost_by_shuffle(model, *(part[:2000] for part in test), -np.log(10)),
        "cpu_seconds": seconds,
    }


def ensemble_member(x, y, seconds):
    """The FNP's encoder under a softmax, trained by Adam with a cosine schedule."""
    network = torch.nn.Sequential(
        pf.nn.ConvEncoder(x.shape[1:]), torch.nn.Linear(128, KEPT_CLASSES)
    )
    optimizer, start = torch.optim.Adam(network.parameters()), time.process_time()
    while (done := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 + np.cos(np.pi * done)) / 2
        rows = torch.randint(len(x), (128,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
    return network.eval().requires_grad_(False)


def leave_out(train, test):
    """Digits 7, 8 and 9 are strange. The five members share the FNP's training time."""
    x, y = (part[train[1] < KEPT_CLASSES] for part in train)
    model, seconds = fit(x, y)
    known, queries = (torch.tensor((part - x.mean()) / x.std()).float() for part in (x, test[0]))
    torch.manual_seed(0)
    members = [ensemble_member(known, torch.tensor(y).long(), seconds / 5) for _ in range(5)]

    def run(network, images):
        return torch.cat([network(block) for block in images.split(250)])

    def distance(embed):
        search = NearestNeighbors(n_neighbors=1).fit(embed(known[model.references_]))
        return search.kneighbors(embed(queries))[0][:, 0]

    probabilities = torch.stack([run(member, queries).softmax(-1) for member in members]).mean(0)
    scores = {
        "novelty": model.novelty(test[0]),
        "ensemble_entropy": torch.special.entr(probabilities).sum(-1),
        "nearest_in_pixels": distance(lambda images: images.flatten(1)),
        "nearest_in_features": distance(lambda images: run(members[0][0], images)),
    }
    return {name: roc_auc_score(test[1] >= KEPT_CLASSES, score) for name, score in scores.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("fashion_folder", type=Path)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    sets = load(arguments.folder, arguments.fashion_folder)
    for case in arguments.cases:
        if case == "left_out":
            result = leave_out(*sets["mnist"])
        else:
            result = classify(*sets[case], sets["fashion" if case == "mnist" else "mnist"][1][0])
        record("image_classes", case, {key: round(float(v), 4) for key, v in result.items()})
