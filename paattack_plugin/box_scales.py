"""The scales on which models write boxes. It imports nothing, so that --help can list them."""

COMMON_SCALE = "1000"
# By name: the coordinate of the image's far edge, or None for the pixels of the image that the model saw.
BOX_SCALES = {COMMON_SCALE: 1000, "1": 1, "100": 100, "1024": 1024, "pixels": None}
