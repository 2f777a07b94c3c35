"""One file a model family. Each has `recognise(module)`, which returns its Tower or None."""

from . import clip, dinov2, internvl, llava, open_clip_vit, qwen3_vl, siglip, smolvlm, timm_vit, vit

FAMILIES = (
    timm_vit.recognise,
    open_clip_vit.recognise,
    clip.recognise,
    siglip.recognise,
    dinov2.recognise,
    vit.recognise,
    llava.recognise,
    smolvlm.recognise,
    internvl.recognise,
    qwen3_vl.recognise,
)
