"""Train torchvision's SSD, SSDLite, RetinaNet and FCOS with tkernels' losses."""

from tkernels import _migrations
from tkernels.integrations.torchvision.api import patch, unpatch

__all__ = ["patch", "unpatch"]
__getattr__ = _migrations.former_names(__name__)
