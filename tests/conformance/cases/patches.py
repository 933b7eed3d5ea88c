import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, batched
from tests.conformance.windows import add_windows, pair, window_cells, windows


def unfold(x, kernel, layout, **settings):
    patches = windows(x if layout == "NCHW" else np.moveaxis(x, -1, -3), kernel, **settings)
    ordered = np.einsum("...chwrs->...crshw" if layout == "NCHW" else "...chwrs->...rschw", patches)
    return ordered.reshape(*x.shape[:-3], np.prod(ordered.shape[-5:-2]), np.prod(ordered.shape[-2:]))


def fold(x, size, kernel, layout, **settings):
    counts = [len(table) for table in window_cells(size, kernel, **settings)]
    if layout == "NCHW":
        patches = np.einsum("...crshw->...chwrs", x.reshape(*x.shape[:-2], -1, *pair(kernel), *counts))
        return add_windows(patches, size, **settings)
    patches = np.einsum("...rschw->...chwrs", x.reshape(*x.shape[:-2], *pair(kernel), -1, *counts))
    return np.moveaxis(add_windows(patches, size, **settings), -3, -1)


def case(formula, name, x, *sizes, layout="NCHW", **settings):
    has_batch = len(x) == (4 if formula is unfold else 3) and x[0] > 0
    return Formula(
        f"{formula.__name__} {name}",
        lambda x: getattr(tg, formula.__name__)(x, *sizes, layout=layout, **settings),
        lambda x: formula(x, *sizes, layout, **settings),
        (batched(x) if has_batch else x,),
    )


CASES = [
    case(unfold, "padded", (2, 17, 4, 5), 3, padding=1),
    case(unfold, "tiles", (2, 3, 7, 6), (3, 2), stride=(3, 2)),
    case(unfold, "dilated in NHWC", (2, 7, 6, 15), 2, layout="NHWC", dilation=(3, 2), padding=((0, 1), (2, 0))),
    case(unfold, "no images", (0, 2, 4, 4), 2),
    case(fold, "overlapping", (2, 3 * 9, 12), (5, 7), 3, stride=2, padding="same"),
    case(fold, "gaps in a single image", (2 * 4, 6), (6, 8), 2, stride=3),
    case(fold, "large dilated window in NHWC", (1, 12 * 3, 8), (6, 7), (3, 4), layout="NHWC", dilation=(2, 1)),
]
