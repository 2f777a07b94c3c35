"""One file a model family. Each has `recognise(module)`, which returns its Tower or None."""

from . import blip, clip, dinov2, general, internvl, llava, open_clip_vit, qwen_vl, siglip, smolvlm, timm_vit, vit

FAMILIES = (
    timm_vit.recognise,
    open_clip_vit.recognise,
    clip.recognise,
    siglip.recognise,
    dinov2.recognise,
    vit.recognise,
    blip.recognise,
    llava.recognise,
    smolvlm.recognise,
    internvl.recognise,
    qwen_vl.recognise,
    general.recognise,  # last, as it takes whatever has get_image_features
)
