"""Pictures of images."""

import torch
from matplotlib.axes import Axes
from torch import Tensor

from pyroflow.diagnostics.panels import one_axes
from pyroflow.processes.referencing import Parents


def plot_images(images: Tensor, ax: Axes | None = None) -> Axes:
    """Draw grey images of shape ``(rows, columns, height, width)`` as a grid, ink on white."""
    images = torch.as_tensor(images).detach().cpu().float()
    if images.dim() != 4 or not images.numel():
        raise ValueError(
            f"images has shape {tuple(images.shape)}. Reshape it to (rows, columns, height, width)."
        )
    rows, columns = images.shape[:2]
    framed = torch.nn.functional.pad(images, (1, 1, 1, 1), value=torch.nan)
    mosaic = framed.transpose(1, 2).flatten(2).flatten(0, 1)
    ax = one_axes(ax, (0.7 * columns, 0.7 * rows))
    ax.imshow(mosaic.numpy(), cmap="gray_r", extent=(-0.5, columns - 0.5, rows - 0.5, -0.5))
    ax.set(xticks=[], yticks=[], frame_on=False)
    return ax


def plot_parents(
    queries: Tensor, references: Tensor, parents: Parents, ax: Axes | None = None
) -> Axes:
    """Draw each query image beside its most probable parents, with their probabilities.

    Args:
        queries: Images ``(N, height, width)``.
        references: The reference set's images ``(R, height, width)``.
        parents: What the model's ``parents`` gave for the queries.
        ax: Where to draw; a new figure by default.
    """
    queries, references = (torch.as_tensor(part).cpu() for part in (queries, references))
    rows, k = parents.indices.shape
    if references.dim() != 3 or queries.shape != (rows, *references.shape[1:]):
        raise ValueError(
            f"queries has shape {tuple(queries.shape)} and references {tuple(references.shape)}. "
            f"Reshape them to ({rows}, height, width) and (references, height, width)."
        )
    ax = plot_images(torch.cat([queries[:, None], references[parents.indices.cpu()]], 1), ax)
    for row, probabilities in enumerate(parents.probabilities.tolist()):
        for column, probability in enumerate(probabilities, start=1):
            ax.text(column, row + 0.5, f"{probability:.2f}", ha="center", va="center", size=7)
    ax.axvline(0.5, color="tab:red", linewidth=1)
    ax.set_xticks([0, (k + 1) / 2], ["query", "most probable parents"])
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    return ax
