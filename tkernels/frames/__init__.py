"""A loss is a formula on a frame. The frame owns the rest: weights, reduction, backends, autograd and tiling."""
