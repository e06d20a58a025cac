"""A VAE on dequantised MNIST, with a convolutional flow as its decoder."""

import argparse
import math
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from common import RESULTS, record

import pyroflow as pf

SHAPE, LATENTS = (1, 28, 28), 8


class VAE(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = pf.nn.NormalHead(LATENTS, context=784, hidden=(256,))
        self.decoder = pf.Flow(SHAPE, LATENTS, field=pf.nn.ConvField(SHAPE, LATENTS))

    def model(self, x):
        with pyro.plate("images", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(LATENTS), 1).to_event(1))
            pyro.sample("x", self.decoder(z), obs=x)

    def guide(self, x):
        with pyro.plate("images", len(x)):
            pyro.sample("z", self.encoder(x.flatten(1)))


def dequantised(pixels, device):
    pixels = torch.as_tensor(pixels, device=device).view(-1, *SHAPE)
    return (pixels + torch.rand(pixels.shape, device=device)) / 256


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds mnist.npz")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    mnist, vae = np.load(options.data / "mnist.npz"), VAE().to(options.device)
    train, test = (dequantised(mnist[part], options.device) for part in ("x_train", "x_test"))
    history = pf.fit(
        vae, train, epochs=options.epochs, batch_size=options.batch_size, progress=False
    )

    print("Training loss per image:", [round(loss) for loss in history.loss])
    with torch.no_grad():
        model, elbo = pf.matching(vae.model), pyro.infer.Trace_ELBO()
        nats = sum(elbo.loss(model, vae.guide, batch) for batch in test.split(200)) / test.numel()
        z = torch.cat(
            [torch.randn(20, LATENTS).to(test), vae.encoder(test[:10].flatten(1)).sample()]
        )
        drawn = vae.decoder(z).sample()
    rows = torch.cat([drawn[:20], test[:10], drawn[20:]]).clamp(0, 1).view(4, 10, 28, 28)
    ax = pf.plot_images(rows)
    ax.set_yticks(range(4), ["samples", "samples", "test images", "from their z"])
    result = {"bound in bits per pixel": round(nats / math.log(2) + 8, 2)}
    record(
        "images", f"{options.epochs} epochs, batch {options.batch_size}, {options.device}", result
    )
    ax.figure.savefig(RESULTS / "images.png", dpi=80)
