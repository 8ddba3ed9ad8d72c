"""A loss is a loss on a template. The template owns the rest: weights, reduction, backends, autograd and tiling."""
