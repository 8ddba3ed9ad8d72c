"""A loss gives its formula to a template, which owns the rest: weights, reduction, backends, autograd and tiling."""
