"""Values such as 1e30 among ordinary numbers, which most often stand for a gap."""

import numpy as np

REMOTE = 1e6  # times as far from the median as the next value, as in one Cauchy sample in 10^6
MOST_REMOTE, LEAST_ORDINARY = 3, 4  # different distances
MARGIN = 100


def ordinary_range(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, limits that only a few remote values pass; infinite if it has none.

    >>> low, high = ordinary_range(np.array([[1, 2, 4, 8, 16, 32, 1e30]]).T)
    >>> low.item(), high.item()
    (-2392.0, 2408.0)
    """
    centre, reach = np.median(rows, 0), np.full(rows.shape[1], np.inf)
    distances = np.abs(rows - centre)
    nearest = distances.min(0, where=distances > 0, initial=np.inf)
    for place in np.flatnonzero(distances.max(0) / REMOTE > nearest):
        ranked = np.unique(distances[:, place])
        ranked = ranked[max(LEAST_ORDINARY, len(ranked) - MOST_REMOTE) - 1 :]
        if (jumps := ranked[1:] / REMOTE > ranked[:-1]).any():
            reach[place] = MARGIN * ranked[jumps.argmax()]
    return centre - reach, centre + reach
