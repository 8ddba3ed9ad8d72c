"""One-to-one matching of queries with boxes, and the losses of DETR and its heirs."""
