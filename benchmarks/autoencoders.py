"""The default FPAutoencoder against a VAE and a VampPrior, and what only it can do.

python benchmarks/autoencoders.py DATA_FOLDER FASHION_FOLDER [--cases ...] [--seeds 0 1]
"""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import vae_peers
from common import RESULTS, c2st, compare, record
from image_classes import load
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import pyroflow as pf
from pyroflow.processes.observations import Observations
from pyroflow.recipes import autoencoding

CASES = "mnist", "fashion", "flow_prior", "left_out", "graph", "flow_step"
TABLE_CASES = "flow_decoder", "two_latents"
TEST_ROWS, DRAWS = 2000, 1000
LEFT_OUT, EXAMPLES = 4, 20


def grey_and_test(sets, name):
    """Training images as probabilities, one binarisation of the first test images, their labels."""
    (train, labels), (test, test_labels) = sets[name]
    uniform = np.random.default_rng(0).random((TEST_ROWS, 28, 28))
    binary = (uniform < test[:TEST_ROWS, 0] / 255).astype(np.float32)
    return train[:, 0] / np.float32(255), labels, binary, test_labels[:TEST_ROWS]


def fitted(X, seed, *settings, **options):
    start = time.process_time()
    model = pf.FPAutoencoder(*settings, random_state=seed, **options).fit(X)
    return model, round(time.process_time() - start)


def summary(scores, ours=None, **more):
    """The NLL, and how far it lies above ours on the same rows, with the standard error."""
    result = {"nll": round(-float(scores.mean()), 2)}
    if ours is not None:
        gaps = ours - np.asarray(scores)
        result["above_ours"] = [
            round(float(v), 2) for v in (gaps.mean(), gaps.std() / len(gaps) ** 0.5)
        ]
    return result | more


def design_of(model):
    return autoencoding.Design(model.codec_.layout(), model.image_shape_, "bernoulli")


def against_peers(sets, name, seed):
    grey, _, test, _ = grey_and_test(sets, name)
    model, seconds = fitted(grey, seed, "bernoulli")
    ours = model.score_samples(test, DRAWS)
    result = summary(ours, seconds=seconds, epochs=len(model.history_.loss))
    record("autoencoders", f"{name} {seed} FPAutoencoder", result)
    other = grey_and_test(sets, "mnist" if name == "fashion" else "fashion")[2]
    record("autoencoders", f"{name} {seed} uses", uses(model, grey, test[:500], other[:500]))
    if not seed:
        draw(model, test, RESULTS / f"autoencoder_{name}.png")
    rows = torch.tensor(grey).flatten(1)
    for peer, inputs in ("VAE", 0), ("VampPrior", vae_peers.PSEUDO_INPUTS):
        torch.manual_seed(seed)
        build = lambda inputs=inputs: vae_peers.VAE(design_of(model), rows, inputs)  # noqa: E731
        vae, epochs, used = vae_peers.trained(build, rows, seconds)
        scores = vae.log_prob(torch.tensor(test).flatten(1), DRAWS)
        result = summary(scores, ours, seconds=round(used), epochs=epochs)
        record("autoencoders", f"{name} {seed} {peer}", result)


def uses(model, grey, test, other):
    """Copying, anomalies and imputation."""
    references = torch.tensor(grey[model.references_]).flatten(1)

    def distance(images):
        nearest = torch.cdist(torch.tensor(images).float().flatten(1), references).amin(1)
        return [round(float(q), 2) for q in nearest.quantile(torch.tensor([0.05, 0.5]))]

    both, is_other = np.concatenate([test, other]), np.arange(2 * len(test)) >= len(test)
    holed, truth = test[:100].copy(), test[:100, 14:]
    holed[:, 14:] = np.nan
    inked = (model.sample_missing(holed, 100)[:, :, 14:].sum(0) + 0.5) / 101
    usual = grey[:, 14:].mean(0)
    figures = {
        "auroc_novelty": roc_auc_score(is_other, model.novelty(both)),
        "auroc_density": roc_auc_score(is_other, -model.score_samples(both, 16)),
        "lower_half_brier": np.square(inked - truth).mean(),
        "mean_image_brier": np.square(usual - truth).mean(),
        "inked_where_90_percent_sure": truth[inked > 0.9].mean(),
    }
    copying = {"samples_distance": distance(model.sample(500)), "test_distance": distance(test)}
    return copying | {name: round(float(value), 3) for name, value in figures.items()}


def draw(model, test, path):
    holed = test[:14].copy()
    holed[:, 14:] = np.nan
    rows = {
        "samples": model.sample(42, smooth=True),
        "examples": test[:14],
        "like them": model.sample(28, like=test[:14], smooth=True),
        "with gaps": holed,
        "filled in": model.sample_missing(holed, 2),
    }
    labelled_grid(rows, path)


def labelled_grid(rows, path):
    grids = [images.reshape(-1, 14, 28, 28) for images in rows.values()]
    ax = pf.plot_images(np.concatenate(grids))
    ax.set_yticks(np.cumsum([0, *map(len, grids)])[:-1], rows)
    plt.savefig(path, dpi=60)


def flow_prior(sets, seed):
    grey, _, test, _ = grey_and_test(sets, "mnist")
    model, seconds = fitted(grey, seed, "bernoulli", prior="flow")
    kept = bool(model.program_.calibration.keeps_prior)
    result = summary(model.score_samples(test, DRAWS), seconds=seconds, flow_kept=kept)
    record("autoencoders", f"mnist {seed} FPAutoencoder with a flow prior", result)


def left_out(sets, seed):
    grey, labels, test, test_labels = grey_and_test(sets, "mnist")
    model, _ = fitted(grey[labels != LEFT_OUT], seed, "bernoulli")
    reader = LogisticRegression(C=0.05, max_iter=200)
    reader.fit(grey[:10_000].reshape(-1, 784), labels[:10_000])
    examples = np.random.default_rng(seed).permutation(grey[labels == LEFT_OUT])[:EXAMPLES]
    result, rows = {}, {}
    for stage in "before", "after":
        samples = model.sample(504, smooth=True)
        share = (reader.predict(samples.reshape(-1, 784)) == LEFT_OUT).mean()
        scores = model.score_samples(test[test_labels == LEFT_OUT], DRAWS)
        result[stage], rows[stage] = (
            summary(scores, read_as_the_class=round(share, 3)),
            samples[:28],
        )
        model.set_reference(examples)
    record("autoencoders", f"left_out {seed}", result)
    if not seed:
        labelled_grid({"examples": examples[:14]} | rows, RESULTS / "autoencoder_left_out.png")


def program(grey, *, flow, bandwidth=None):
    """The default networks in an FPVAE whose 256 references stay as they are."""
    model = pf.FPAutoencoder("bernoulli", max_steps=1).fit(grey[:50])
    rows, design = torch.tensor(grey).flatten(1), design_of(model)
    vae = pf.FPVAE(
        *design.networks(Observations(rows)),
        rows[:256],
        num_data=len(rows) - 256,
        prior=pf.Flow(24, hidden=128) if flow else None,
        u_features=24,
        z_features=16,
        reference_batch=128,
        augment=torch.bernoulli,
    )
    if bandwidth is not None:
        vae.log_bandwidth.requires_grad_(False).fill_(np.log(bandwidth))
    return vae, rows[256:]


def graph(sets, seed):
    """Ablations of the program as it is trained, before any calibration: 8 epochs each."""
    grey, _, test, _ = grey_and_test(sets, "mnist")
    rows, base = torch.tensor(test[:1000]).flatten(1), None
    for name, options in {
        "learned graph": {"flow": False},
        "every edge": {"flow": False, "bandwidth": 1e6},
        "learned graph, flow prior": {"flow": True},
    }.items():
        torch.manual_seed(seed)
        vae, leaves = program(grey, **options)
        settings = {"batch_size": 256, "learning_rate": autoencoding.LEARNING_RATE, "warmup": 150}
        pf.fit(vae, leaves, epochs=8, progress=False, **settings)
        scores = pf.log_likelihood(vae, rows, num_samples=100).numpy()
        record("autoencoders", f"graph {seed} {name}", summary(scores, base))
        base = scores if base is None else base


def flow_step(sets, seed):
    grey = grey_and_test(sets, "mnist")[0]
    rows = torch.tensor(grey[:5248]).flatten(1)
    design = design_of(pf.FPAutoencoder("bernoulli", max_steps=1).fit(grey[:50]))

    def steps(flow):
        changed = autoencoding.Design(**vars(design) | {"flow_prior": flow})
        vae = autoencoding.build(changed, Observations(rows[:128]), 5120)
        return lambda: (
            20 * len(pf.fit(vae, rows[128:], epochs=2, batch_size=256, progress=False).loss)
        )

    record("autoencoders", "step ms", compare({"normal": steps(False), "flow": steps(True)}, 5))


def flow_decoder(folder, seed, latent_size=None):
    """Protein's nine inputs are skewed and tightly related; the flow and Normal see them alike."""
    X = np.random.default_rng(seed).permutation(np.load(folder / "uci/protein.npz")["x"])
    train, test = X[:10_000], X[-1000:]
    for likelihood in ("normal", "flow") if latent_size else ("normal", "flow", "auto"):
        model, seconds = fitted(train, seed, likelihood, latent_size=latent_size)
        accuracy = c2st(test, model.sample(len(test)))
        result = summary(model.score_samples(test[:500], 100), c2st=round(accuracy, 3))
        case = f"protein {seed} {likelihood}" + (f", {latent_size} latents" if latent_size else "")
        record("autoencoders", case, result | {"seconds": seconds})


def two_latents(folder, seed):
    flow_decoder(folder, seed, 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("fashion_folder", type=Path)
    parser.add_argument(
        "--cases", nargs="+", choices=CASES + TABLE_CASES, default=CASES + TABLE_CASES
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    sets = load(arguments.folder, arguments.fashion_folder)
    for case in arguments.cases:
        for seed in arguments.seeds:
            if case in sets:
                against_peers(sets, case, seed)
            else:
                globals()[case](arguments.folder if case in TABLE_CASES else sets, seed)
