"""Images: content-addressed EROFS layers, from OCI archives, from sandboxes, or from what is on the host."""

from posttrain.sandbox.images.host import BUSYBOX, PYTHON
from posttrain.sandbox.images.layers import TOOLKIT
from posttrain.sandbox.images.store import Image, ImageStore, Layer

__all__ = ["BUSYBOX", "PYTHON", "TOOLKIT", "Image", "ImageStore", "Layer"]
