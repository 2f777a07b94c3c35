"""The scales on which models write boxes. It imports nothing, so that --help can list them."""

COMMON_SCALE = "1000"  # the one that the prompt asks for
BOX_SCALES = (COMMON_SCALE, "1", "100", "1024", "pixels", "pixels28")
_QWEN_GRID = 28  # Qwen2.5-VL's stock processor rounds each side to a multiple of this


def far_edge(box_scale: str, side: int) -> int:
    """The coordinate at which a side of this many pixels ends."""
    if box_scale == "pixels28":
        return _QWEN_GRID * max(1, round(side / _QWEN_GRID))
    return side if box_scale == "pixels" else int(box_scale)
